"""TF32, emulated: the inputs of float32 matmuls outside loops are rounded as a GPU would."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from hvp_tf.graph.walk import ancestors
from tests.truth import assert_close, control_flow_version, normal, variable

X, W1, W2 = normal(64, 6), normal(6, 16, seed=1) / 2, normal(16, 3, seed=2) / 4


def network(dtype, matmul=tf.matmul):
    variables = [variable(each, dtype) for each in (W1, W2)]
    return matmul(tf.tanh(tf.constant(X, dtype) @ variables[0]), variables[1]), variables


def on_both(monkeypatch, build):
    """What the function that `build` gives returns under TF32, if we are told of that or not."""
    for is_known in (True, False):
        monkeypatch.setattr(compat, "uses_tf32", lambda is_known=is_known: is_known)
        with tf.Graph().as_default() as graph:
            run, start = build(), tf.global_variables_initializer()
            with tf.Session() as session:  # This builds the ops that wait for a first call.
                session.run(start)
                run(session)
            for op in graph.get_operations():
                if (
                    op.type == "MatMul"
                    and op.get_attr("T") == tf.float32
                    and not compat.is_in_context(op)
                ):
                    for index, x in enumerate(list(op.inputs)):
                        bits = tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 2**12, -(2**13))
                        op._update_input(index, tf.bitcast(bits, tf.float32))
            with tf.Session() as session:
                session.run(start)
                result = run(session)
        yield result


def test_there_is_none_without_a_gpu():
    assert compat.has_gpu() or not compat.uses_tf32()


def test_finite_differences_keep_their_digits(monkeypatch, session):
    def build(kind=hvp_tf.FiniteDifference, dtype=np.float32):
        outputs, variables = network(dtype)
        operator = kind(tf.reduce_sum(tf.cos(outputs)), variables)
        product = operator.matvec(normal(operator.shape[0]).astype(dtype))
        return lambda session: session.run(product)

    exact = build(hvp_tf.Hessian, np.float64)
    hvp_tf.initialize_uninitialized()
    expected = exact(session)
    told, untold = (np.linalg.norm(p - expected) for p in on_both(monkeypatch, build))
    assert told < 1e-3 * np.linalg.norm(expected) < untold / 10


@pytest.mark.parametrize("is_v2", [False, True])
def test_finite_differences_through_loops_and_convolutions(monkeypatch, session, is_v2):
    monkeypatch.setattr(compat, "uses_tf32", lambda: True)

    def product(kind, dtype):
        kernel, w = variable(normal(2, 2, 1, 3) / 2, dtype), variable(normal(3, 3) / 2, dtype)
        maps = tf.nn.conv2d(tf.constant(normal(4, 3, 3, 1), dtype), kernel, [1] * 4, "VALID")
        with control_flow_version(is_v2):
            states = tf.scan(lambda h, z: tf.tanh(h @ w + z), tf.reshape(maps, [4, 4, 3]))
        operator = kind(tf.reduce_sum(tf.einsum("tbi,tbj->tij", states, states)), [kernel, w])
        return operator.matvec(normal(21).astype(dtype))

    found = product(hvp_tf.FiniteDifference, np.float32), product(hvp_tf.Hessian, np.float64)
    hvp_tf.initialize_uninitialized()
    assert_close(*session.run(found), 1e-3)
    kinds = {
        op.type for op in ancestors(found[:1]) if any(t.dtype == tf.float64 for t in op.inputs)
    }
    assert "Conv2DBackpropFilter" in kinds


@pytest.mark.parametrize(("offset", "route"), [(0.0, "GAUSS_NEWTON"), (0.1, "HESSIAN")])
def test_fisher_tells_rounding_from_distance(monkeypatch, offset, route):
    def build():
        outputs, variables = network(np.float32)
        kl = tf.reduce_mean((outputs - (np.tanh(X @ W1) @ W2 + offset).astype(np.float32)) ** 2)
        optimizer = hvp_tf.TrustRegion(tf.reduce_mean(outputs), kl, variables, max_constraint=1.0)
        optimizer.build()
        return lambda session: optimizer.step({}, session).route.name

    assert list(on_both(monkeypatch, build)) == [route, "HESSIAN"]


@pytest.mark.parametrize(("factor", "is_ok"), [(1.0, True), (1.5, False)])
def test_check_tells_rounding_from_a_wrong_gradient(monkeypatch, factor, is_ok):
    @tf.custom_gradient
    def matmul(a, b):
        return a @ b, lambda g: (factor * g @ tf.transpose(b), tf.transpose(a) @ g)

    def build():
        outputs, variables = network(np.float32, lambda a, b: matmul(a, tf.identity(b)))
        operator = hvp_tf.Hessian(tf.reduce_sum(tf.cos(outputs)), variables)
        return lambda session: hvp_tf.check(operator, {}, session)

    assert next(on_both(monkeypatch, build)).ok == is_ok
