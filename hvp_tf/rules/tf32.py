"""TF32: recent GPUs round the inputs of float32 matmuls and convolutions to ten bits."""

from __future__ import annotations

from typing import Iterable, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.copier import clone
from hvp_tf.graph.dtypes import widened, wider_attributes
from hvp_tf.graph.refusal import describe

_KINDS = ("BatchMatMul", "Conv2D", "Conv3D", "CudnnRNN", "DepthwiseConv2d", "Einsum", "MatMul")
_DTYPES = (tf.float32, tf.complex64)


def is_rounded(op: tf.Operation) -> bool:
    is_candidate = op.type.startswith(_KINDS) and op.outputs[0].dtype in _DTYPES
    return is_candidate and compat.uses_tf32() and not compat.hides_gpus(op.graph)


def rounding(ops: Iterable[tf.Operation]) -> float:
    """TF32's epsilon if it applies to any of `ops`, or else 0."""
    return 2.0**-10 if any(map(is_rounded, ops)) else 0.0


def unrounded(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The results of `op` on `inputs`, by way of float64."""
    if op.type.startswith("CudnnRNN"):  # It hands its gradient a buffer that cannot be cast.
        raise UnsupportedOpError(
            f"Differences of {describe(op)} would be lost in TF32's rounding. First call "
            "tf.config.experimental.enable_tensor_float_32_execution(False)."
        )
    results = clone(op, list(map(widened, inputs)), **wider_attributes(op))
    return [tf.cast(result, op.outputs[0].dtype) for result in results]
