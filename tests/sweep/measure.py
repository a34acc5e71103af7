"""Compares the derivatives through one op with differences of its values."""

import contextlib
import inspect

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels, ops

import hvp_tf
from hvp_tf import compat
from hvp_tf.graph import repairs
from tests import truth
from tests.sweep.recipes import RECIPES

# The step and the tolerance. Float32 serves only where an op has no float64 kernel.
_PRECISION = {tf.float64: (2e-4, 1e-5), tf.float32: (8e-3, 3e-2)}


def differentiable_ops():
    """The ops that have a registered gradient and a CPU kernel, and those that we repair."""
    registry = ops._gradient_registry
    names = {name for name in registry.list() if registry.lookup(name) is not None}
    return sorted(
        name
        for name in names.union(repairs.SECOND_ORDER)
        if hasattr(tf.raw_ops, name)
        and any(k.device_type == "CPU" for k in kernels.get_registered_kernels_for_op(name).kernel)
    )


class _Op:
    def __init__(self, name):
        self.name = name
        self.parameters = inspect.signature(getattr(tf.raw_ops, name)).parameters

    def __call__(self, *values, **options):
        return getattr(tf.raw_ops, self.name)(**dict(zip(self.parameters, values)), **options)


class _Inputs:
    def __init__(self, dtype):
        self.dtype, self.variables = dtype, []

    def variable(self, *shape):
        size, index = int(np.prod(shape)), len(self.variables)
        places = np.random.RandomState(index).permutation(size) + (0.37 + 0.29 * index) % 1
        values = (0.15 + 0.7 * places / size).reshape(shape)
        self.variables.append(truth.variable(values, self.dtype.as_numpy_dtype, use_resource=True))
        return self.variables[-1]

    def __call__(self, *shape):
        return tf.identity(self.variable(*shape))

    def v1_control_flow(self):
        return compat.light_control_flow()


def _default_recipe(op, x):
    required = [p for p in op.parameters.values() if p.default is inspect.Parameter.empty]
    return op(*(x(3, 3) for _ in required))


@contextlib.contextmanager
def _fresh_session():
    before = tf.control_flow_v2_enabled()
    tf.enable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf.Session() as session:
            yield session
    finally:
        if not before:
            tf.disable_control_flow_v2()


def _run_forward(name, inputs):
    """All the op's floating-point results as one float64 vector, or None if it cannot be fed."""
    try:
        parts = []
        for y in tf.nest.flatten(RECIPES.get(name, _default_recipe)(_Op(name), inputs)):
            parts += [tf.real(y), tf.imag(y)] if y.dtype.is_complex else [y] * y.dtype.is_floating
        outputs = tf.concat([tf.cast(tf.reshape(y, [-1]), tf.float64) for y in parts], 0)
        truth.initialize()
        size = tf.get_default_session().run(outputs).size
    except (tf.OpError, AttributeError, NotImplementedError, TypeError, ValueError):
        return None
    used = {op.type for op in tf.get_default_graph().get_operations()}
    return tf.reshape(outputs, [size]) if name in used else None


def measure(name):
    """The op's outcome, as docs/ops.md words it. Fails an assertion if a result is wrong."""
    for dtype in _PRECISION:
        with _fresh_session():
            inputs = _Inputs(dtype)
            outputs = _run_forward(name, inputs)
            if outputs is None:
                continue
            # CTC's float64 kernel takes some of its logarithms in float32.
            rounds = name == "CTCLoss" or any(t.dtype == tf.float32 for t in _results_of(name))
            precision = _PRECISION[tf.float32 if rounds else dtype]
            if _is_answered(outputs, inputs.variables, *precision):
                repaired = name in repairs.FIRST_ORDER or name in repairs.SECOND_ORDER
                return "repaired" if repaired else "right"
            alone = inputs.variables if len(inputs.variables) > 1 else []
            answered = [_is_answered(outputs, [variable], *precision) for variable in alone]
            return "partly refused" if any(answered) else "refused"
    return "not covered"


def _results_of(name):
    return [
        t for op in tf.get_default_graph().get_operations() if op.type == name for t in op.outputs
    ]


def _is_answered(outputs, variables, step, tolerance):
    """False if products are refused. Whatever is not refused must be right."""
    session = tf.get_default_session()
    targets = 0.5 * truth.normal(int(outputs.shape[0]), seed=1)
    loss = tf.reduce_sum(tf.square(outputs - targets)) / 2
    point = truth.values_of(variables).astype(np.float64)
    u, v = truth.normal(2, len(point), seed=2)
    # Partly along v, so that a product which is wrongly zero cannot hide.
    u, v = (u + v) / np.abs(u + v).max(), v / np.abs(v).max()
    function = truth.as_function(outputs, variables)
    residual = function(point) - targets
    ju, jv = (truth.slope(function, point, direction, step / 2) for direction in (u, v))
    bend = residual @ truth.bend(function, point, u, v, step)
    scale = np.linalg.norm(ju) * np.linalg.norm(jv) + abs(bend) + 1e-3
    cases = [
        (lambda: hvp_tf.flat_gradient(loss, variables), residual @ ju),
        (lambda: hvp_tf.hvp(loss, variables, v), ju @ jv + bend),
        (lambda: hvp_tf.GaussNewton(loss, variables, outputs=outputs).matvec(v), ju @ jv),
    ]
    tensors = []
    with contextlib.suppress(hvp_tf.UnsupportedOpError):
        for build, _ in cases:
            tensors.append(build())
    found = [u @ vector for vector in session.run(tensors)]
    expected = [value for _, value in cases[: len(found)]]
    np.testing.assert_allclose(
        found, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=False
    )
    return len(found) == len(cases)
