"""How to feed each op. In a recipe, `op` is the raw op and `x(*shape)` a new floating-point input.

An op without a recipe gets a 3×3 matrix for each input. Values lie between 0 and 1, well apart.
"""

import numpy as np
import tensorflow.compat.v1 as tf

from hvp_tf.compat import list_ops

IMAGE, VOLUME, ONES, WINDOW = (1, 3, 3, 2), (1, 2, 3, 2, 1), [1] * 4, [1, 2, 2, 1]
POOL, POOL_3D = (WINDOW, ONES, "VALID"), ([1, 2, 2, 1, 1], [1] * 5, "VALID")
POOLED, POOLED_3D = (1, 2, 2, 2), (1, 1, 2, 2, 1)
INDICES, SHAPE = np.int64([[0, 0], [0, 2], [2, 1]]), np.int64([3, 3])
IDS, ROWS, PADS = [0, 0, 1], [[2], [0]], [[1, 0], [1, 1]]
SEED = [1, 2]


def eye(x):
    return tf.eye(3, dtype=x.dtype)


def zero(x):
    return tf.zeros([], x.dtype)


def definite(x):
    root = x(3, 3)
    return tf.matmul(root, root, transpose_b=True) + eye(x)


def wide(x, *shape):
    """Values of both signs, so far apart that no step in float32 reorders them."""
    return 16 * x(*shape) - 8.1


def complex_(x, *shape):
    return tf.complex(x(*shape), x(*shape))


def sparse(x):
    return INDICES, x(3), SHAPE


def other_sparse(x):
    return INDICES[1:], x(2), SHAPE


def items(x):
    return list_ops.tensor_list_from_tensor(x(3, 2), [2])


def stacked(handle, x):
    return list_ops.tensor_list_stack(handle, x.dtype, element_shape=[2])


def array(x):
    return tf.TensorArray(x.dtype, 3, clear_after_read=False)


def v1(function):
    """A recipe that is built with v1 control flow and arrays."""

    def recipe(op, x):
        with x.v1_control_flow():
            return function(x)

    return recipe


def max_pool_grad(pool, shape, pooled, settings):
    def recipe(op, x):
        images = wide(x, *shape)
        return op(images, pool(images, *settings), x(*pooled), *settings)

    return recipe


def batch_norm_grad(op, x):
    images, scale = x(*IMAGE), x(2)
    saved = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=scale, offset=[0.0] * 2, mean=[], variance=[]
    )
    return op(x(*IMAGE), images, scale, *saved[3 : 6 if op.name.endswith("3") else 5])[:3]


def as_csr(x):
    return tf.raw_ops.DenseToCSRSparseMatrix(dense_input=x(3, 3), indices=INDICES)


def from_csr(matrix, x):
    return tf.raw_ops.CSRSparseMatrixToDense(sparse_input=matrix, type=x.dtype)


def ragged(x):
    return tf.RaggedTensor.from_row_lengths(x(3), [2, 0, 1])


def loop(x, make=None):
    factor = (make or x)(2)
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y * factor)), (0, x(2)))[1]


def branch(x, make=None):
    a, b = x(2), (make or x)(2)
    return tf.cond(tf.reduce_sum(a) > 0, lambda: a * b, lambda: a + b)


def case(x, make=None):
    a = (make or x)(2)
    return tf.switch_case(tf.placeholder_with_default(1, []), [lambda: a + 1, lambda: a**3])


_GROUPS = {
    # Elementwise
    "Acosh Spence": lambda op, x: op(1 + x(3)),
    "Abs Elu LeakyRelu Relu Relu6 Selu Sign Softplus Softsign": lambda op, x: op(wide(x, 4)),
    "EluGrad LeakyReluGrad Relu6Grad ReluGrad SeluGrad SoftplusGrad SoftsignGrad": lambda op, x: op(
        x(4), x(4) - 0.52
    ),
    "Add AddV2 Atan2 Div DivNoNan FloorDiv FloorMod Maximum Minimum Mul MulNoNan Pow RealDiv "
    "SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy": lambda op, x: op(x(2, 3), x(3)),
    "AddN Pack": lambda op, x: op([x(2), x(2)]),
    "BiasAdd BiasAddV1": lambda op, x: op(x(2, 3), x(3)),
    "Cast": lambda op, x: op(x(3), tf.complex128),
    "CheckNumerics CheckNumericsV2": lambda op, x: op(x(3), "message"),
    "ClipByValue": lambda op, x: op(x(6), x() / 3, 0.6 + x() / 3),
    "Polygamma": lambda op, x: op(np.array(2, x.dtype.as_numpy_dtype), 1 + x(3)),
    "Zeta": lambda op, x: op(2 + x(3), 1 + x(3)),
    "Select SelectV2": lambda op, x: op([True, False], x(2), x(2)),
    "IdentityN": lambda op, x: op([x(2), x(3)]),
    "Print": lambda op, x: op(x(2), [0], first_n=0),
    "EnsureShape PlaceholderWithDefault": lambda op, x: op(x(2), [2]),
    "EagerPyFunc": lambda op, x: tf.reshape(tf.py_function(tf.sin, [x(2)], x.dtype), [2]),
    # Complex numbers
    "Angle ComplexAbs Imag Real": lambda op, x: op(complex_(x, 3), x.dtype),
    "Complex": lambda op, x: complex_(x, 3),
    "Conj FFT FFT2D FFT3D IFFT IFFT2D IFFT3D": lambda op, x: op(complex_(x, 2, 2, 3)),
    "ConjugateTranspose": lambda op, x: op(complex_(x, 2, 3), [1, 0]),
    "RFFT": lambda op, x: tf.signal.rfft(x(2, 4)),
    "RFFT2D": lambda op, x: tf.signal.rfft2d(x(2, 4)),
    "IRFFT": lambda op, x: tf.signal.irfft(complex_(x, 2, 3)),
    "IRFFT2D": lambda op, x: tf.signal.irfft2d(complex_(x, 2, 3)),
    # Reductions and scans
    "Cumprod Cumsum CumulativeLogsumexp EuclideanNorm ExpandDims "
    "Max Mean Min NthElement Prod Sum": (lambda op, x: op(x(2, 3), 1)),
    "IsotonicRegression": lambda op, x: op(tf.exp(3 * x(2, 4)), x.dtype),
    "TopKV2": lambda op, x: op(x(2, 3), 2),
    "SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum": lambda op, x: op(x(3, 2), IDS),
    "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum": (
        lambda op, x: op(x(3, 2), [1, 0, 1], 2)
    ),
    "SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum": lambda op, x: op(
        x(3, 2), [2, 0, 2], IDS
    ),
    "SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments "
    "SparseSegmentSumWithNumSegments": lambda op, x: op(x(3, 2), [2, 0, 2], IDS, 3),
    "SparseSoftmaxCrossEntropyWithLogits": lambda op, x: op(x(2, 3), [2, 0]),
    "CTCLoss": lambda op, x: op(x(2, 1, 3), np.int64([[0, 0]]), [1], [2])[0],
    # Rearranging
    "BatchToSpace": lambda op, x: op(x(4, 1, 1, 2), [[0, 0], [0, 1]], 2),
    "BatchToSpaceND": lambda op, x: op(x(4, 1, 1, 2), [2, 2], [[0, 0], [0, 1]]),
    "SpaceToBatch": lambda op, x: op(x(1, 1, 2, 2), [[0, 1], [0, 0]], 2),
    "SpaceToBatchND": lambda op, x: op(x(1, 1, 2, 2), [2, 2], [[0, 1], [0, 0]]),
    "DepthToSpace SpaceToDepth": lambda op, x: op(x(1, 2, 2, 4), 2),
    "BroadcastTo": lambda op, x: op(x(3), [2, 3]),
    "Concat": lambda op, x: op(0, [x(2), x(3)]),
    "ConcatV2": lambda op, x: op([x(2), x(3)], 0),
    "Diag": lambda op, x: op(x(3)),
    "DynamicPartition": lambda op, x: op(x(3), [1, 0, 1], 2),
    "DynamicStitch": lambda op, x: op([[2, 0], [1, 0]], [x(2), x(2)]),
    "ParallelDynamicStitch": lambda op, x: op([[2, 0], [1, 3]], [x(2), x(2)]),
    "Fill": lambda op, x: op([2], x()),
    "Gather": lambda op, x: op(x(3, 2), [2, 0, 2]),
    "GatherNd": lambda op, x: op(x(3, 2), [[2], [0], [2]]),
    "GatherV2": lambda op, x: op(x(2, 3), [2, 0, 2], 1),
    "ReadVariableOp": lambda op, x: x(3),
    "ResourceGather": lambda op, x: x.variable(3, 2).sparse_read([2, 0, 2]),
    "ResourceGatherNd": lambda op, x: x.variable(3, 2).gather_nd([[2], [0], [2]]),
    "MirrorPad": lambda op, x: op(x(2, 3), PADS, "REFLECT"),
    "MirrorPadGrad": lambda op, x: op(x(3, 4), PADS, "REFLECT"),
    "Pad": lambda op, x: op(x(2, 3), PADS),
    "PadV2": lambda op, x: op(x(2, 3), PADS, x()),
    "Reshape Tile": lambda op, x: op(x(2, 3), [3, 2]),
    "Reverse": lambda op, x: op(x(3), [True]),
    "ReverseSequence": lambda op, x: op(x(2, 3), [2, 3], 1),
    "ReverseV2 Transpose": lambda op, x: op(x(2, 3), [1, 0]),
    "Roll": lambda op, x: op(x(3), 1, 0),
    "ScatterNd": lambda op, x: op(ROWS * 2, x(4), [3]),
    "ScatterNdNonAliasingAdd TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub": (
        lambda op, x: op(x(3), ROWS * 2, x(4))
    ),
    "TensorScatterUpdate": lambda op, x: op(x(3), ROWS, x(2)),
    "Slice": lambda op, x: op(x(4), [1], [2]),
    "Split": lambda op, x: op(0, x(4), 2),
    "SplitV": lambda op, x: op(x(4), [1, 3], 0, 2),
    "StridedSlice": lambda op, x: op(x(5), [0], [4], [2]),
    "StridedSliceGrad": lambda op, x: op([5], [0], [4], [2], x(2)),
    "TensorStridedSliceUpdate": lambda op, x: op(x(5), [0], [4], [2], x(2)),
    "Unpack": lambda op, x: op(x(2, 2), 2),
    # Linear algebra
    "BatchMatMulV3": lambda op, x: op(x(2, 2, 3), x(3, 2), x.dtype),
    "LogMatrixDeterminant": lambda op, x: op(definite(x))[1],
    "Cholesky MatrixDeterminant MatrixInverse MatrixSquareRoot": (lambda op, x: op(definite(x))),
    "SelfAdjointEigV2": lambda op, x: [
        abs(each) for each in op(definite(x) * [1, 2, 3] * [[1], [2], [3]])
    ],
    "Svd Qr": lambda op, x: [tf.square(each) for each in op(x(3, 3) + eye(x) * [1, 2, 3])],
    "Eig": lambda op, x: op(x(3, 3) + eye(x) * [1, 3, 5], tf.complex128)[0],
    "MatrixSolve MatrixTriangularSolve": lambda op, x: op(definite(x), x(3, 2)),
    "MatrixSolveLs": lambda op, x: op(x(3, 2), x(3, 1), tf.cast(x(), tf.float64)),
    "BandedTriangularSolve": lambda op, x: op(1 + x(2, 3), x(3, 1)),
    "TridiagonalSolve": lambda op, x: op(x(3, 3) + [[0], [3], [0]], x(3, 1)),  # noqa: RUF005
    "TridiagonalMatMul": lambda op, x: op(x(1, 3), x(1, 3), x(1, 3), x(3, 2)),
    "Einsum": lambda op, x: op([x(2, 3), x(3, 2)], "ab,bc->ca"),
    "MatrixBandPart": lambda op, x: op(x(3, 3), 1, 0),
    "MatrixDiagPartV2 MatrixDiagPartV3": lambda op, x: [
        op(x(3, 3), k, zero(x)) for k in (0, [0, 1])
    ],
    "MatrixDiagV2 MatrixDiagV3": lambda op, x: [op(x(2), k, -1, -1, zero(x)) for k in (0, 1)],
    "MatrixSetDiag": lambda op, x: op(x(3, 3), x(3)),
    "MatrixSetDiagV2 MatrixSetDiagV3": lambda op, x: [op(x(3, 3), x(3 - k), k) for k in (0, 1)],
    # Convolutions, pooling and normalisation
    "Conv2D DepthwiseConv2dNative": lambda op, x: op(x(*IMAGE), x(2, 2, 2, 1), ONES, "VALID"),
    "Conv2DBackpropFilter": lambda op, x: op(x(*IMAGE), [2] * 4, x(*POOLED), ONES, "VALID"),
    "Conv2DBackpropInput": lambda op, x: op(IMAGE, x(2, 2, 2, 2), x(*POOLED), ONES, "VALID"),
    "DepthwiseConv2dNativeBackpropFilter": (
        lambda op, x: op(x(*IMAGE), [2, 2, 2, 1], x(*POOLED), ONES, "VALID")
    ),
    "DepthwiseConv2dNativeBackpropInput": (
        lambda op, x: op(IMAGE, x(2, 2, 2, 1), x(*POOLED), ONES, "VALID")
    ),
    "Conv3D": lambda op, x: op(x(*VOLUME), x(2, 2, 1, 1, 1), *POOL_3D[1:]),
    "Conv3DBackpropFilterV2": lambda op, x: op(
        x(*VOLUME), [2, 2, 1, 1, 1], x(*POOLED_3D), *POOL_3D[1:]
    ),
    "Conv3DBackpropInputV2": lambda op, x: op(
        VOLUME, x(2, 2, 1, 1, 1), x(*POOLED_3D), *POOL_3D[1:]
    ),
    "Dilation2D": lambda op, x: op(wide(x, *IMAGE), x(2, 2, 2), ONES, ONES, "VALID"),
    "AvgPool MaxPool MaxPoolV2 MaxPoolWithArgmax": lambda op, x: op(x(*IMAGE), *POOL),
    "AvgPool3D MaxPool3D": lambda op, x: op(x(*VOLUME), *POOL_3D),
    "AvgPoolGrad": lambda op, x: op(IMAGE, x(*POOLED), *POOL),
    "AvgPool3DGrad": lambda op, x: op(VOLUME, x(*POOLED_3D), *POOL_3D),
    "MaxPoolGrad MaxPoolGradV2": max_pool_grad(tf.nn.max_pool, IMAGE, POOLED, POOL),
    "MaxPoolGradGrad": max_pool_grad(tf.nn.max_pool, IMAGE, IMAGE, POOL),
    "MaxPool3DGrad": max_pool_grad(tf.nn.max_pool3d, VOLUME, POOLED_3D, POOL_3D),
    "MaxPool3DGradGrad": max_pool_grad(tf.nn.max_pool3d, VOLUME, VOLUME, POOL_3D),
    "FractionalAvgPool FractionalMaxPool": (
        lambda op, x: op(x(1, 4, 4, 1), [1.0, 1.5, 1.5, 1.0], deterministic=True, seed=1, seed2=1)
    ),
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": (
        lambda op, x: op(x(*IMAGE), x(2), x(2), [], [])[:3]
    ),
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3": batch_norm_grad,
    "LRN": lambda op, x: op(x(*IMAGE)),
    "BlockLSTM BlockLSTMV2": lambda op, x: op(
        np.int64(2), x(2, 1, 1), x(1, 1), x(1, 1), x(2, 4), x(1), x(1), x(1), x(4)
    )[-1],
    # Images
    "AdjustContrastv2": lambda op, x: op(x(*IMAGE), x()),
    "CropAndResize": lambda op, x: op(x(*IMAGE), [[0.1, 0.1, 0.9, 0.8]], [0], [2, 2]),
    "ExtractImagePatches": lambda op, x: op(x(*IMAGE), WINDOW, ONES, ONES, "VALID"),
    "ExtractVolumePatches": lambda op, x: op(x(*VOLUME), *POOL_3D),
    "ImageProjectiveTransformV2": (
        lambda op, x: op(x(*IMAGE), [[1.3, 0.2, 0, 0, 0.8, 0.1, 0, 0]], [3, 3], "BILINEAR")
    ),
    "ImageProjectiveTransformV3": (
        lambda op, x: op(x(*IMAGE), [[1.3, 0.2, 0, 0, 0.8, 0.1, 0, 0]], [3, 3], 0.0, "BILINEAR")
    ),
    "RGBToHSV": lambda op, x: op(x(2, 3) + [0, 1, 2]),  # noqa: RUF005
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": lambda op, x: op(
        x(*IMAGE), [4, 2]
    ),
    "ScaleAndTranslate": lambda op, x: op(x(*IMAGE), [4, 2], [1.3, 0.7], [0.0, 0.0]),
    # Quantisation
    "FakeQuantWithMinMaxArgs": lambda op, x: op(x(3)),
    "FakeQuantWithMinMaxVars QuantizeAndDequantizeV2 QuantizeAndDequantizeV4": (
        lambda op, x: op(x(3), -x(), 1 + x())
    ),
    "FakeQuantWithMinMaxVarsPerChannel": lambda op, x: op(x(2, 3), -x(3), 1 + x(3)),
    "QuantizeAndDequantizeV3": lambda op, x: op(x(3), -x(), 1 + x(), 4),
    "QuantizeAndDequantizeV4Grad": lambda op, x: op(x(3), x(3), -x(), 1 + x()),
    # Sampling
    "StatelessParameterizedTruncatedNormal": lambda op, x: op([2], SEED, x(), x(), -x(), 2 + x()),
    "StatelessRandomGammaV2": lambda op, x: op([2], SEED, 1 + x(2)),
    # Sparse and ragged tensors
    "SparseAdd": lambda op, x: op(*sparse(x), *other_sparse(x), zero(x)),
    "SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseTensorDenseAdd "
    "SparseTensorDenseMatMul": lambda op, x: op(*sparse(x), x(3, 3)),
    "SparseFillEmptyRows": lambda op, x: op(*sparse(x), x()),
    "SparseMatMul": lambda op, x: op(x(2, 3), x(3, 2)),
    "SparseReduceSum": lambda op, x: op(*sparse(x), 1),
    "SparseReorder": lambda op, x: op(INDICES[::-1], x(3), SHAPE),
    "SparseSlice": lambda op, x: op(*sparse(x), np.int64([0, 1]), SHAPE),
    "SparseSoftmax": lambda op, x: op(*sparse(x)),
    "SparseSparseMaximum SparseSparseMinimum": lambda op, x: op(*sparse(x), *other_sparse(x)),
    "SparseToDense": lambda op, x: op(INDICES, SHAPE, x(3), x()),
    "CSRSparseMatrixToDense DenseToCSRSparseMatrix": lambda op, x: from_csr(as_csr(x), x),
    "CSRSparseMatrixToSparseTensor": lambda op, x: op(as_csr(x), x.dtype),
    "SparseMatrixMatMul": lambda op, x: op(as_csr(x), x(3, 2)),
    "SparseMatrixSparseMatMul": lambda op, x: from_csr(op(as_csr(x), as_csr(x), x.dtype), x),
    "SparseMatrixTranspose": lambda op, x: from_csr(op(as_csr(x), x.dtype), x),
    "SparseTensorToCSRSparseMatrix": lambda op, x: from_csr(op(*sparse(x)), x),
    "RaggedFillEmptyRows": lambda op, x: op(np.int64([0, 0, 2]), x(3), np.int64(3), x()),
    "RaggedGather": lambda op, x: op([np.int64([0, 2, 3])], x(3), [1, 0, 1], 1),
    "RaggedTensorToSparse": lambda op, x: ragged(x).to_sparse().values,
    "RaggedTensorToTensor": lambda op, x: ragged(x).to_tensor(x()),
    "RaggedTensorFromVariant RaggedTensorToVariant": lambda op, x: tf.map_fn(
        tf.reduce_sum, ragged(x), x.dtype
    ),
    # Lists, arrays and control flow
    "TensorListConcatV2": lambda op, x: list_ops.tensor_list_concat(items(x), x.dtype),
    "TensorListFromTensor TensorListStack": lambda op, x: stacked(items(x), x),
    "TensorListGather": lambda op, x: op(items(x), [2, 0, 2], [2], x.dtype),
    "TensorListGetItem": lambda op, x: op(items(x), 1, [2], x.dtype),
    "TensorListPopBack": lambda op, x: op(items(x), [2], x.dtype)[1],
    "TensorListPushBack": lambda op, x: stacked(op(items(x), x(2)), x),
    "TensorListResize": lambda op, x: stacked(op(items(x), 2), x),
    "TensorListScatter": lambda op, x: stacked(op(x(2, 2), [1, 0], [2]), x),
    "TensorListScatterIntoExistingList": lambda op, x: stacked(op(items(x), x(2, 2), [2, 0]), x),
    "TensorListScatterV2": lambda op, x: stacked(op(x(2, 2), [1, 0], [2], 2), x),
    "TensorListSetItem": lambda op, x: stacked(op(items(x), 1, x(2)), x),
    "TensorListSplit": lambda op, x: stacked(op(x(4), [2], np.int64([2, 2])), x),
    "OptionalFromValue OptionalGetValue": lambda op, x: tf.raw_ops.OptionalGetValue(
        optional=tf.raw_ops.OptionalFromValue(components=[x(2)]),
        output_types=[x.dtype],
        output_shapes=[[2]],
    ),
    "TensorArrayConcatV3 TensorArraySplitV3": v1(
        lambda x: array(x).split(x(6), [2, 2, 2]).concat()
    ),
    "TensorArrayGatherV3 TensorArrayScatterV3": v1(
        lambda x: array(x).unstack(x(3, 2)).gather([2, 0, 2])
    ),
    "TensorArrayReadV3 TensorArrayWriteV3": v1(lambda x: array(x).write(1, x(2)).read(1)),
    "Enter Exit LoopCond NextIteration": v1(loop),
    "Merge Switch": v1(branch),
    "StatelessWhile": lambda op, x: loop(x),
    "StatelessIf": lambda op, x: branch(x),
    "StatelessCase": lambda op, x: case(x),
    # Reading a variable inside makes them stateful.
    "While": lambda op, x: loop(x, x.variable),
    "If": lambda op, x: branch(x, x.variable),
    "Case": lambda op, x: case(x, x.variable),
}

RECIPES = {name: recipe for names, recipe in _GROUPS.items() for name in names.split()}
