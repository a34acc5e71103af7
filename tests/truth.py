"""Truth that owes nothing to hvp_tf or to tf.gradients: float64 differences of values."""

import collections
import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

IS_TF1 = tf.__version__.startswith("1.")
# Control flow and kind of variable, as each TensorFlow has them by default.
USUAL_PAIRS = [("v1", "ref"), ("v2", "resource")]


@contextlib.contextmanager
def control_flow_version(is_v2):
    switch = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    before = tf.control_flow_v2_enabled()
    switch[is_v2]()
    try:
        yield
    finally:
        switch[before]()


class TracingSession(tf.Session):
    """Counts the ops that it has run, by their type."""

    def __init__(self, **options):
        super().__init__(**options)
        self.ran = collections.Counter()

    def run(self, fetches, feed_dict=None):
        options, found = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), tf.RunMetadata()
        results = super().run(fetches, feed_dict, options, found)
        nodes = (node for device in found.step_stats.dev_stats for node in device.node_stats)
        self.ran.update(node.timeline_label.partition("(")[0].split(" ")[-1] for node in nodes)
        return results


def variable(value, dtype=np.float64, name="w", **options):
    """A variable of the kind that the `variable_kind` fixture has chosen."""
    name = tf.get_default_graph().unique_name(name, mark_as_used=False).rpartition("/")[2]
    return tf.get_variable(name, initializer=np.asarray(value, dtype), **options)


def normal(*shape, seed=0, dtype=np.float64):
    return np.asarray(np.random.RandomState(seed).standard_normal(shape), dtype)


def weights(*shape, dtype=np.float64):
    seed = 100 + len(tf.global_variables())
    return variable(0.6 * normal(*shape, seed=seed), dtype)


def initialize():
    tf.get_default_session().run(tf.global_variables_initializer())


def values_of(variables):
    return np.concatenate([np.ravel(value) for value in tf.get_default_session().run(variables)])


def as_function(tensor, variables, feed=None):
    """`tensor` as a function of the flat variables, which it writes and then puts back."""
    session, start = tf.get_default_session(), values_of(variables)
    writes = [v.initializer for v in variables]
    shapes = [v.shape.as_list() for v in variables]
    ends = np.cumsum([v.shape.num_elements() for v in variables])

    def write(flat):
        parts = [np.array(part.reshape(shape)) for part, shape in zip(np.split(flat, ends), shapes)]
        session.run(writes, {op.inputs[1]: part for op, part in zip(writes, parts)})

    def function(flat):
        write(flat)
        value = session.run(tensor, feed)
        write(start)
        return value

    return function


def slope(function, point, direction, step=1e-3):
    """The derivative along `direction`, to fourth order."""
    near, far = (
        function(point + k * step * direction) - function(point - k * step * direction)
        for k in (1, 2)
    )
    return (8 * near - far) / (12 * step)


def jacobian(function, point):
    return np.stack([np.ravel(slope(function, point, e)) for e in np.eye(len(point))], axis=1)


def bend(function, point, u, v, step=1e-3):
    """uᵀ·H·v."""
    return slope(lambda p: slope(function, p, v, step), point, u, step)


def hessian(function, point, step=2e-3):
    """Second differences at two steps, extrapolated to fourth order."""

    def entry(u, v):
        return sum(s * t * function(point + s * u + t * v) for s in (1, -1) for t in (1, -1)) / 4

    moves = step * np.eye(len(point))
    result = np.zeros((len(point), len(point)))
    for i, j in zip(*np.triu_indices(len(point))):
        near, far = entry(moves[i], moves[j]), entry(2 * moves[i], 2 * moves[j]) / 4
        result[i, j] = result[j, i] = (4 * near - far) / (3 * step**2)
    return result


def assert_close(found, expected, tolerance=1e-6):
    """Relative to the largest expected entry, so that a tiny truth cannot pass as zero."""
    found, expected = np.asarray(found), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False
    )


def assert_is_hessian_product(multiply, loss, variables, feed=None, tolerance=1e-6, step=1e-3):
    """Compares `multiply(v)`, a tensor or an array, with random second differences."""
    point = values_of(variables).astype(np.float64)
    v, *probes = normal(4, len(point), seed=7) / np.sqrt(len(point))
    function = as_function(loss, variables, feed)
    expected = [bend(function, point, u, v, step) for u in probes]
    assert np.abs(expected).max() > 1e-6
    product = multiply(v)
    if isinstance(product, tf.Tensor):
        product = tf.get_default_session().run(product, feed)
    assert_close(np.array(probes) @ product, expected, tolerance)
