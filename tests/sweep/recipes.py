"""How to feed each op.

In a recipe, `op` is the raw op, `x(*shape)` a new floating-point input, and `x.choose(...)` one of
some options. An op without a recipe gets a batch of rows of three for each input.
"""

import numpy as np
import tensorflow.compat.v1 as tf

from hvp_tf.compat import list_ops
from tests.truth import IS_TF1

ROWS = 3
IMAGE, VOLUME, ONES, WINDOW = (1, 3, 3, 2), (1, 2, 3, 2, 1), [1] * 4, [1, 2, 2, 1]
INDICES, SHAPE = np.int64([[0, 0], [0, 2], [2, 1]]), np.int64([3, 3])
IDS, PLACES, PADS = [0, 0, 2], [[2], [0]], [[1, 0], [1, 1]]
SEED = [1, 2]
# Where three entries tie, the slope of the middle one need not lie between those of a line's sides.
ORDER_STATISTICS = {"ClipByValue", "Eig", "IsotonicRegression", "NthElement", "Svd", "TopKV2"}


def zero(x):
    return tf.zeros([], x.dtype)


def square(x, *sizes):
    size = x.choose(*sizes or (3,))
    return x(None, size, size)


def matrix(x):
    return x(*x.choose((3, 3), (4, 2), (2, 3)))


def complex_(x, *shape):
    return tf.complex(x.real_part(*shape), x.real_part(*shape))


def projectors(vectors):
    """What is left of a matrix's columns without their arbitrary signs and phases."""
    return vectors[..., :, None, :] * tf.conj(vectors[..., None, :, :])


def eigen(op, x, *dtype):
    used = x.choose("values", "vectors", "values alone")
    values, vectors = op(x(3, 3), *dtype, compute_v=used != "values alone")
    return [values, projectors(vectors)] if used == "vectors" else values


def svd(op, x):
    used, is_full = x.choose("values", "vectors", "values alone"), x.choose(False, True)
    values, u, v = op(matrix(x), used != "values alone", is_full)
    count = tf.size(values)
    both = u[:, None, :count] * tf.conj(v[None, :, :count]) if used == "vectors" else values
    return [values, both]


def qr(op, x):
    """With a positive diagonal, since the kernel's own signs jump."""
    q, r = op(matrix(x))
    signs = tf.sign(tf.real(tf.linalg.diag_part(r)))
    signs, count = tf.cast(signs, x.dtype), tf.size(signs)
    return [q[:, :count] * signs, r[:count] * signs[:, None]]


def tridiagonal_solve(op, x):
    plainly = {"perturb_singular": False} if "perturb_singular" in op.parameters else {}
    return op(x(3, 3), x(3, 1), **plainly)


def least_squares(op, x):
    a = matrix(x)
    return op(a, like(x, a[:, :1]), x.choose(0.0, 0.5))


def fourier(function, make, lengths):
    """The lengths keep, crop or pad the input, and are even or odd."""
    return lambda op, x: function(make(x), x.choose(*lengths))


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


def laid_out(x, rank):
    """A data format, and a function that orders a list for it."""
    letters = "DHW"[-rank:]
    if x.choose(False, True):
        return f"NC{letters}", lambda n, middle, c: [n, c, *middle]
    return f"N{letters}C", lambda n, middle, c: [n, *middle, c]


def convolution(op, x):
    """Also for the ops of the backward pass."""
    rank = 3 if "3D" in op.name else 2
    data_format, order = laid_out(x, rank)
    # The last leaves nothing of a VALID convolution.
    size, window = x.choose((4, 2), (8, 1), (5, 3), (2, 3))
    stride, dilation = x.choose((1, 1), (2, 1), (1, 2))
    if op.name == "Conv2DBackpropFilter" and window == 1:
        stride = 1  # oneDNN's AVX2 kernel would write out of bounds.
    options = {
        "strides": order(1, [stride] * rank, 1),
        "dilations": order(1, [dilation] * rank, 1),
        "padding": x.choose(
            "VALID", "SAME", *["EXPLICIT"] * ("explicit_paddings" in op.parameters)
        ),
        "data_format": data_format,
    }
    if options["padding"] == "EXPLICIT":
        options["explicit_paddings"] = np.ravel(order([0, 0], [[1, 2]] * 2, [0, 0])).tolist()
    shape, filters = order(None, [size] * 2 + [window] * (rank - 2), 3), [window] * rank + [3, 2]
    if "Backprop" not in op.name:
        return op(x(*shape), x(*filters), **options)
    images = x(*shape)
    forward = getattr(tf.raw_ops, op.name.partition("Backprop")[0])
    seeds = like(x, forward(input=images, filter=tf.zeros(filters, x.dtype), **options))
    if "Input" in op.name:
        return op(tf.shape(images), x(*filters), seeds, **options)
    return op(images, filters, seeds, **options)


def like(x, tensor):
    """An input of this tensor's shape, which may be known only in a run."""
    places = tf.range(tf.size(tensor)) % 23
    values = tf.reshape(tf.gather(x(23), places), tf.shape(tensor))
    return tf.ensure_shape(values, tensor.shape)


def pool(op, x):
    """Also for the ops of the backward pass, and of its own."""
    rank = 3 if "3D" in op.name else 2
    data_format, order = laid_out(x, rank)
    across_channels = [(2, 1, 1, 2)] * (op.name in ("MaxPool", "MaxPoolV2"))
    size, window, stride, depth = x.choose(
        (4, 2, 2, 1), (3, 3, 1, 1), (3, 2, 1, 1), *across_channels
    )
    options = {
        "ksize": order(1, [window] * rank, depth),
        "strides": order(1, [stride] * rank, depth),
        "padding": x.choose(
            "VALID", "SAME", *["EXPLICIT"] * ("explicit_paddings" in op.parameters)
        ),
    }
    if options["padding"] == "EXPLICIT":
        options["explicit_paddings"] = np.ravel(order([0, 0], [[1, 0]] * 2, [0, 0])).tolist()
    if "data_format" in op.parameters:
        options["data_format"] = data_format
    # With no rows, oneDNN's backward kernels end the process.
    images = x(*order(2 if "Grad" in op.name else None, [size] * rank, 2))
    if "Grad" not in op.name:
        return op(images, **options)
    # At a tie, these ops' values jump.
    images += tf.reshape(tf.sin(tf.cast(tf.range(tf.size(images)), x.real)), tf.shape(images))
    pooled = getattr(tf.raw_ops, op.name.replace("Grad", ""))(
        **{"value" if op.name == "AvgPoolGrad" else "input": images}, **options
    )
    if op.name.startswith("Avg"):
        return op(tf.shape(images), like(x, pooled), **options)
    seeds = like(x, images if "GradGrad" in op.name else pooled)
    result = op(images, pooled, seeds, **options)
    with tf.control_dependencies([result]):  # Otherwise the kernel may clear their buffer first.
        return [result, seeds + 1]


def batch_norm(op, x):
    data_format, order = laid_out(x, 2)
    is_training = x.choose(True, False)
    moments = ([], []) if is_training else (x(2), 1 + x(2) ** 2)
    options = {"epsilon": 0.5, "data_format": data_format, "is_training": is_training}
    return op(x(*order(None, [2, 1], 2)), x(2), x(2), *moments, **options)[: 1 + 2 * is_training]


def diagonals(op, x):
    """The main diagonal, another, and a band."""
    k, lengths = x.choose((0, [3]), (1, [2]), ([-1, 1], [3, 3]))
    if "Part" in op.name:
        # On 1.15, the op's own shape is wrong unless its input's is known.
        matrix = tf.ensure_shape(x(3, 3), [3 if IS_TF1 else None] * 2)
        return op(matrix, k, zero(x) + x.choose(0, 1))
    if "Set" in op.name:
        return op(x(3, 3), x(*lengths), k)
    return op(x(*lengths), k, -1, -1, zero(x))


def batch_norm_grad(op, x):
    images, scale = x(*IMAGE), x(2)
    saved = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=scale, offset=[0.0] * 2, mean=[], variance=[]
    )
    return op(
        x(*IMAGE), images, scale, *saved[3 : 6 if op.name.endswith("3") else 5], data_format="NHWC"
    )[:3]


def as_csr(x):
    return tf.raw_ops.DenseToCSRSparseMatrix(dense_input=x(3, 3), indices=INDICES)


def from_csr(matrix, x):
    return tf.raw_ops.CSRSparseMatrixToDense(sparse_input=matrix, type=x.dtype)


def ragged(x):
    return tf.RaggedTensor.from_row_lengths(x(3), [2, 0, 1])


def on_variable(x, read):
    """A linear `read` of the variable itself, plus the same of its fed part."""
    variable = x.variable(3, 2)
    return read(variable) + tf.gather(x.parts[-1], [2, 0, 2])


def reader(x, is_stateful):
    """A function that gives an input. Reading a variable makes a loop or branch stateful."""
    value, variable, part = x(2), x.variables[-1], x.parts[-1]
    return lambda: variable + part if is_stateful else value


def loop(x, is_stateful=False):
    factor = reader(x, is_stateful)
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y * factor())), (0, x(2)))[
        1
    ]


def branch(x, is_stateful=False):
    a, b = x(2), reader(x, is_stateful)
    return tf.cond(tf.reduce_sum(a) > 0.1, lambda: a * b(), lambda: a + b())


def case(x, is_stateful=False):
    a = reader(x, is_stateful)
    return tf.switch_case(tf.placeholder_with_default(1, []), [lambda: a() + 1, lambda: a() ** 3])


_GROUPS = {
    # Elementwise
    "Expm1": lambda op, x: op(x(None, 3) / 4),  # For a large imaginary part, 1.15's value is wrong.
    "Acosh": lambda op, x: op(1 + x(None)),
    "Add AddV2 Atan2 Div DivNoNan FloorDiv FloorMod Maximum Minimum Mul MulNoNan Pow RealDiv "
    "SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy": lambda op, x: op(x(None, 1), x(3)),
    "LeakyRelu": lambda op, x: op(x(None, 3), x.choose(0.2, 0.0, -0.5, 2.0)),
    "LeakyReluGrad": lambda op, x: op(x(None, 3), x(None, 3), x.choose(0.2, -0.5)),
    "AddN Pack": lambda op, x: op([x(None, 2), x(None, 2)]),
    "BiasAdd BiasAddV1": lambda op, x: op(x(None, *[2] * x.choose(1, 4)), x(2)),
    "BiasAddGrad": lambda op, x: op(x(None, *[2] * x.choose(1, 3))),
    "Cast": lambda op, x: op(x(3), x.choose(tf.complex128, tf.float64)),
    "CheckNumerics CheckNumericsV2": lambda op, x: op(x(3), "message"),
    "ClipByValue": lambda op, x: op(x(6), x() / 3, 0.6 + x() ** 2),
    "Polygamma": lambda op, x: op(np.array(2, x.dtype.as_numpy_dtype), 1 + x(3)),
    "Zeta": lambda op, x: op(2 + x(3), 1 + x(3)),
    "Select SelectV2": lambda op, x: op([True, False], x(2), x(2)),
    "IdentityN": lambda op, x: op([x(2), x(3)]),
    "Print": lambda op, x: op(x(2), [0], first_n=0),
    "EnsureShape PlaceholderWithDefault": lambda op, x: op(x(2), [2]),
    "EagerPyFunc": lambda op, x: tf.reshape(tf.py_function(tf.sin, [x(2)], x.dtype), [2]),
    # Complex numbers
    "Angle ComplexAbs Imag Real": lambda op, x: op(complex_(x, None, 2), x.real),
    "Complex": lambda op, x: complex_(x, 3),
    "Conj FFT FFT2D FFT3D IFFT IFFT2D IFFT3D": lambda op, x: op(complex_(x, 2, 2, 3)),
    "ConjugateTranspose": lambda op, x: op(complex_(x, 2, 3), [1, 0]),
    "RFFT": fourier(tf.signal.rfft, lambda x: x(None, 4), [[4], [3], [2], [7]]),
    "RFFT2D": fourier(tf.signal.rfft2d, lambda x: x(3, 4), [[3, 4], [2, 3], [4, 6]]),
    "IRFFT": fourier(tf.signal.irfft, lambda x: complex_(x, None, 3), [[4], [5], [2], [8]]),
    "IRFFT2D": fourier(tf.signal.irfft2d, lambda x: complex_(x, 3, 3), [[3, 4], [2, 3], [4, 7]]),
    # Reductions and scans
    "Cumprod Cumsum CumulativeLogsumexp ExpandDims": lambda op, x: op(x(None, 4), x.choose(-1, 0)),
    "EuclideanNorm Max Mean Min Prod Sum": lambda op, x: op(x(None, 3), x.choose(-1, 0, [1, 0])),
    "NthElement": lambda op, x: op(x(None, 4), 1),
    "IsotonicRegression": lambda op, x: op(x(None, 4), x.dtype),
    "TopKV2": lambda op, x: op(x(None, 3), x.choose(2, 3), True),
    "SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum": lambda op, x: op(
        x(None, 2), x.take(IDS)
    ),
    "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum": (
        lambda op, x: op(x(4, 2), x.choose([1, 0, 1, 1], [0, -1, 2, 0]), 3)
    ),
    "SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum": lambda op, x: op(
        x(3, 2), [2, 0, 2], IDS
    ),
    "SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments "
    "SparseSegmentSumWithNumSegments": lambda op, x: op(x(3, 2), [2, 0, 2], IDS, 4),
    "SparseSoftmaxCrossEntropyWithLogits": lambda op, x: op(x(None, 3), x.take([2, 0, 2])),
    "CTCLoss": lambda op, x: op(x(2, 1, 3), np.int64([[0, 0]]), [1], [2])[0],
    # Rearranging
    "BatchToSpace": lambda op, x: op(x(4, 1, 1, 2), [[0, 0], [0, 1]], 2),
    "BatchToSpaceND": lambda op, x: op(x(4, 1, 1, 2), [2, 2], [[0, 0], [0, 1]]),
    "SpaceToBatch": lambda op, x: op(x(1, 1, 2, 2), [[0, 1], [0, 0]], 2),
    "SpaceToBatchND": lambda op, x: op(x(1, 1, 2, 2), [2, 2], [[0, 1], [0, 0]]),
    "DepthToSpace SpaceToDepth": lambda op, x: op(x(1, 2, 2, 4), 2),
    "BroadcastTo": lambda op, x: op(x(3), [2, 3]),
    "Concat": lambda op, x: op(x.choose(0, 1), [x(None, 2), x(None, 2)]),
    "ConcatV2": lambda op, x: op([x(None, 2), x(None, 2)], x.choose(0, -1)),
    "Diag": lambda op, x: op(x(3)),
    "DynamicPartition": lambda op, x: op(x(None), x.take([1, 0, 1]), 3),
    "DynamicStitch": lambda op, x: op([[2, 0], [1, 0]], [x(2), x(2)]),
    "ParallelDynamicStitch": lambda op, x: op([[2, 0], [1, 3]], [x(2), x(2)]),
    "Fill": lambda op, x: op([2], x()),
    "Gather": lambda op, x: op(x(3, 2), x.take([2, 0, 2])),
    "GatherNd": lambda op, x: op(x(3, 2), x.take(x.choose([[2], [0], [2]], [[1, 1]] * 3))),
    "GatherV2": lambda op, x: op(
        x(2, 3, 3), [[2, 0, 2], [1, 1, 0]], *x.choose([1], [-1], [1, 1], [2, 1])
    ),
    "ReadVariableOp": lambda op, x: x(3),
    "ResourceGather": lambda op, x: on_variable(x, lambda w: w.sparse_read([2, 0, 2])),
    "ResourceGatherNd": lambda op, x: on_variable(x, lambda w: w.gather_nd([[2], [0], [2]])),
    "MirrorPad": lambda op, x: op(x(2, 3), PADS),
    "MirrorPadGrad": lambda op, x: op(x(3, 4), PADS),
    "Pad": lambda op, x: op(x(2, 3), PADS),
    "PadV2": lambda op, x: op(x(2, 3), PADS, x()),
    "Reshape Tile": lambda op, x: op(x(2, 3), [3, 2]),
    "Reverse": lambda op, x: op(x(3), [True]),
    "ReverseSequence": lambda op, x: op(x(3, 3), [2, 3, 0], *x.choose([1, 0], [0, 1])),
    "ReverseV2 Transpose": lambda op, x: op(x(2, 3), [1, 0]),
    "Roll": lambda op, x: op(x(2, 3), *x.choose([1, 0], [[-1, 2], [1, -1]])),
    "ScatterNd": lambda op, x: op(PLACES * 2, x(4), [3]),
    "ScatterNdNonAliasingAdd TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub": (
        lambda op, x: op(x(3), PLACES * 2, x(4))
    ),
    "TensorScatterUpdate": lambda op, x: op(x(3), x.choose(PLACES, [[1], [1]]), x(2)),
    "Slice": lambda op, x: op(x(4), [1], [2]),
    "Split": lambda op, x: op(0, x(4), 2),
    "SplitV": lambda op, x: op(x(4), [1, 3], 0, 2),
    "StridedSlice": lambda op, x: op(
        x(None, 3), *x.choose([[0], [4], [2]], [[-1, 1], [0, 3], [-1, 1], 1, 1])
    ),
    "StridedSliceGrad": lambda op, x: op([5], [0], [4], [2], x(2)),
    "TensorStridedSliceUpdate": lambda op, x: op(x(5), [0], [4], [2], x(*x.choose([2], []))),
    "Unpack": lambda op, x: op(x(2, 2), 2, x.choose(0, -1)),
    # Linear algebra
    "MatMul SparseMatMul": lambda op, x: op(x(None, 3), x(*x.choose([3, 3], [None, 3]))),
    "BatchMatMul": lambda op, x: op(x(None, 2, 2), x(None, 2, 2)),
    "BatchMatMulV2": lambda op, x: op(x(None, 2, 2), x(2, 2)),
    "BatchMatMulV3": lambda op, x: op(x(None, 2, 2), x(2, 2), x.dtype),
    # For a complex matrix that is not definite, the kernel gives zeros in place of NaN.
    "Cholesky": lambda op, x: op(square(x) + 30 * x.dtype.is_complex * tf.eye(3, dtype=x.dtype)),
    "LogMatrixDeterminant MatrixInverse MatrixSquareRoot": lambda op, x: op(square(x)),
    "MatrixDeterminant": lambda op, x: op(square(x, 2, 3, 5)),
    "SelfAdjointEigV2": eigen,
    "Eig": lambda op, x: eigen(op, x, tf.complex128 if x.real == tf.float64 else tf.complex64),
    "Svd": svd,
    "Qr": qr,
    "MatrixSolve MatrixTriangularSolve": lambda op, x: op(square(x), x(None, 3, 2)),
    "MatrixSolveLs": least_squares,
    "BandedTriangularSolve": lambda op, x: op(x(2, 3), x(3, 1)),
    "TridiagonalSolve": tridiagonal_solve,
    "TridiagonalMatMul": lambda op, x: op(x(1, 3), x(1, 3), x(1, 3), x(3, 2)),
    "Einsum": lambda op, x: op(
        [x(3, 3), x(3, 2)],
        x.choose("ab,bc->ca", "aa,ab->b", "ab,cd->a", "...a,ab->...b", "ab,bc->aac"),
    ),
    "MatrixBandPart": lambda op, x: op(x(3, 3), *x.choose([1, 0], [-1, 1])),
    "MatrixDiagPart": lambda op, x: op(matrix(x)),
    "MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 "
    "MatrixSetDiagV2 MatrixSetDiagV3": diagonals,
    "MatrixSetDiag": lambda op, x: op(x(3, 3), x(3)),
    # Convolutions, pooling and normalisation
    "Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 "
    "Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter "
    "DepthwiseConv2dNativeBackpropInput": convolution,
    "Dilation2D": lambda op, x: op(x(*IMAGE), x(2, 2, 2), ONES, ONES),
    "AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad MaxPool MaxPool3D MaxPool3DGrad MaxPool3DGradGrad "
    "MaxPoolGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPoolGradV2 MaxPoolV2 MaxPoolWithArgmax": pool,
    "FractionalAvgPool FractionalMaxPool": (
        lambda op, x: op(x(1, 4, 4, 1), [1.0, 1.5, 1.5, 1.0], deterministic=True, seed=1, seed2=1)
    ),
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": batch_norm,
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3": batch_norm_grad,
    "LRN": lambda op, x: op(x(None, 1, 2, 4), *x.choose([], [1, 2.0, 0.5, 0.75])),
    "BlockLSTM BlockLSTMV2": lambda op, x: op(
        np.int64(2), x(2, 1, 1), x(1, 1), x(1, 1), x(2, 4), x(1), x(1), x(1), x(4)
    )[-1],
    # Images
    "AdjustContrastv2": lambda op, x: op(x(*IMAGE), x()),
    "CropAndResize": lambda op, x: op(x(*IMAGE), [[0.1, 0.1, 0.9, 0.8]], [0], [2, 2]),
    "ExtractImagePatches": lambda op, x: op(
        x(*IMAGE), WINDOW, x.choose(ONES, WINDOW), x.choose(ONES, WINDOW)
    ),
    "ExtractVolumePatches": lambda op, x: op(x(*VOLUME), [1, 2, 2, 1, 1], [1] * 5),
    "ImageProjectiveTransformV2": (
        lambda op, x: op(x(*IMAGE), [[1.3, 0.2, 0, 0, 0.8, 0.1, 0, 0]], [3, 3], "BILINEAR")
    ),
    "ImageProjectiveTransformV3": (
        lambda op, x: op(x(*IMAGE), [[1.3, 0.2, 0, 0, 0.8, 0.1, 0, 0]], [3, 3], 0.0, "BILINEAR")
    ),
    "RGBToHSV": lambda op, x: op(x(None, 3)),
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": lambda op, x: op(
        x(None, 3, 3, 1), x.choose([4, 2], [3, 3], [1, 7])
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
    "While": lambda op, x: loop(x, is_stateful=True),
    "If": lambda op, x: branch(x, is_stateful=True),
    "Case": lambda op, x: case(x, is_stateful=True),
}

RECIPES = {name: recipe for names, recipe in _GROUPS.items() for name in names.split()}
