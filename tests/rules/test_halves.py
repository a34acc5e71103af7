import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import IS_TF1, assert_close, initialize, variable

ROWS = 8192
SPREADS = {
    "bias": lambda x, w: tf.nn.bias_add(x, w),
    "sum": lambda x, w: x + w,
    "product": lambda x, w: (x + 1) * w,
    "lookup": lambda x, w: tf.gather(w[None], tf.zeros([ROWS], tf.int32)),
}


@pytest.mark.parametrize("dtype", [tf.float16] if IS_TF1 else [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("name", SPREADS)
def test_every_row_counts_in_sixteen_bits(session, name, dtype):
    w, x = variable([1, 1, 1], np.float32), tf.placeholder(tf.float32, [None, 3])
    outputs = tf.cast(SPREADS[name](tf.cast(x, dtype), tf.cast(w, dtype)), tf.float32)
    initialize()
    bound = hvp_tf.Hessian(tf.reduce_mean(outputs**2), [w]).bind({x: np.zeros((ROWS, 3))})
    assert_close(bound @ np.ones(3), np.full(3, 2 / 3), 1e-2)
