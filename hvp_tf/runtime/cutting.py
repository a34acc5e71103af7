"""How many rows to put in a batch, where the user has not said."""

from __future__ import annotations

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.graph.walk import ancestors, nested_ops

# Of a forward pass: the most for which the rows stay together, and else that of each batch. A
# product takes two to three times as much.
_WHOLE_BYTES = 2**29
_BATCH_BYTES = 2**27
# Fewer would leave the kernels idle.
_LEAST_ROWS = 8
# A 16-bit sum of more rows loses the later ones in its rounding.
_HALF_ROWS = 64
# On which a loss is compared with another way to compute it.
FEW_ROWS = 16
# What may be kept between products, of batches that the user did not ask for.
KEEP_BYTES = 2**30


def most_rows(loss: tf.Tensor, rows: int, longest: int) -> int:
    """Of `rows`. Other sizes that are not known, and loops' lengths, count as `longest`."""
    row_bytes, most = 1, rows
    for outer in ancestors([loss]):
        times = longest if outer.type.endswith("While") else 1
        for tensor in (t for op in nested_ops([outer]) for t in op.outputs):
            sizes = tensor.shape.as_list() if tensor.shape.rank else []
            if None in sizes and tensor.dtype.is_floating:
                sizes.remove(None)
                count = np.prod([longest if size is None else size for size in sizes], dtype=float)
                row_bytes += times * int(count) * tensor.dtype.size
                most = min(most, _HALF_ROWS) if tensor.dtype.size == 2 else most
    if rows * row_bytes > _WHOLE_BYTES:
        most = min(most, max(_BATCH_BYTES // row_bytes, _LEAST_ROWS))
    return most
