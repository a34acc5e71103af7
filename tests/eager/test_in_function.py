"""Eager variables inside tf.function."""

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from hvp_tf import methods
from tests.eager.support import Regression, needs_eager, taped_product
from tests.truth import assert_close, normal

pytestmark = needs_eager
V = normal(4, seed=3)


@pytest.mark.slow
def test_all_that_takes_tensors_sees_present_values_and_survives_retracing():
    model = Regression()
    params, damping = hvp_tf.FlatParams(model.variables), tf.Variable(np.float64(3))

    @tf.function
    def measure(x, y, v):
        outputs = model.outputs(x, y)
        losses = tf.square(outputs - y) / 2
        loss = tf.reduce_mean(losses)
        hessian, jacobian = hvp_tf.Hessian(loss, params), hvp_tf.Jacobian(outputs, params)
        damped = hvp_tf.GaussNewton(loss, model.variables, outputs=outputs, damping=damping)
        return {
            "gradient": hvp_tf.flat_gradient(loss, params),
            "hvp": hvp_tf.hvp(loss, model.variables, v),
            "matrix": hessian.matmat(np.eye(4)),
            "block": hessian.block([model.w]).matvec(v[:3]),
            "sum": (hessian + 2 * hvp_tf.EmpiricalFisher(losses, params)).matvec(v),
            "fisher": hvp_tf.Fisher(loss, params, outputs=outputs).matvec(v),
            "differences": hvp_tf.FiniteDifference(loss, params).matvec(v),
            "solution": hvp_tf.cg(damped, v, tolerance=1e-12),
            "inverse": hvp_tf.Inverse(damped, tolerance=1e-10).matvec(v),
            "both ways": jacobian.rmatvec(jacobian.matvec(v)),
            "rows": hvp_tf.per_example_gradients(losses, params),
            "diagonal": methods.diagonal_fisher(losses, params),
            "moved": params.substitute(v, outputs),
            "values": params.get(),
        }

    for rows in (10, 10, 4):
        x, y = model.x[:rows], model.y[:rows]
        found, truth = measure(x, y, V), model.truth(x, y)
        solution = np.linalg.solve(truth["gauss_newton"] + damping.numpy() * np.eye(4), V)
        assert found["solution"].status == hvp_tf.Status.CONVERGED
        found["solution"] = found["solution"].x
        for name, expected in {
            "gradient": truth["gradients"].mean(0),
            "hvp": truth["hessian"] @ V,
            "matrix": truth["hessian"],
            "block": truth["hessian"][:3, :3] @ V[:3],
            "sum": (truth["hessian"] + 2 * truth["empirical_fisher"]) @ V,
            "fisher": truth["hessian"] @ V,
            "differences": truth["hessian"] @ V,
            "solution": solution,
            "inverse": solution,
            "both ways": rows * truth["gauss_newton"] @ V,
            "rows": truth["gradients"],
            "diagonal": np.diag(truth["empirical_fisher"]),
            "moved": np.tanh(x @ V[:3] + V[3]),
            "values": params.get(),
        }.items():
            assert_close(found[name].numpy(), expected)
        params.set(params.get() / 2)
        damping.assign_add(1)
    assert measure.experimental_get_tracing_count() == 2


def test_loops_around_the_product_and_around_the_loss():
    model = Regression()
    hessian = model.truth()["hessian"]

    @tf.function
    def powers(v):
        loss = model.loss(model.x, model.y)
        for _ in tf.range(2):
            v = hvp_tf.hvp(loss, model.variables, v)
        return v, hvp_tf.cg(lambda u: hvp_tf.hvp(loss, model.variables, u) + 3 * u, v).x

    @tf.function
    def summed(dataset):
        total = tf.zeros([4], tf.float64)
        for x, y in dataset:
            total += hvp_tf.hvp(model.loss(x, y), model.variables, V)
        return total

    power, solution = powers(tf.constant(V))
    assert_close(power.numpy(), hessian @ hessian @ V)
    assert_close((hessian + 3 * np.eye(4)) @ solution.numpy(), power.numpy(), 1e-5)
    dataset = tf.data.Dataset.from_tensor_slices((model.x, model.y)).batch(5)
    assert_close(summed(dataset).numpy(), 2 * hessian @ V)


def test_a_loss_that_starts_outside_its_loop_is_refused():
    model = Regression()

    def product(hold):
        outputs, v = hold(model.outputs(model.x, model.y)), tf.constant(V)
        for _ in tf.range(1):
            v = hvp_tf.hvp(tf.reduce_sum(outputs) * model.b**2, model.variables, v)
        return v

    with pytest.raises(hvp_tf.UnsupportedOpError, match="outside the loop"):
        tf.function(product)(tf.identity)
    expected = 2 * model.outputs(model.x, model.y).numpy().sum() * V * [0, 0, 0, 1]
    assert_close(tf.function(product)(tf.stop_gradient).numpy(), expected)


def test_variables_as_arguments_and_writes_before_and_after():
    w = tf.Variable([1.0, 2.0])
    params, v = hvp_tf.FlatParams([w]), tf.Variable([1.0, 1.0])

    @tf.function
    def newton(given):
        given.assign_add([1.0, 1.0])
        loss = tf.reduce_sum(given**3)
        products = hvp_tf.hvp(loss, [given], v), hvp_tf.hvp(loss, params, v)
        params.set(params.get() - hvp_tf.flat_gradient(loss, params) / products[0])
        return products

    assert np.array(newton(w)).tolist() == [[12, 18]] * 2
    assert w.numpy().tolist() == [1, 1.5]


def test_a_loop_with_an_assertion_in_the_model():
    w = tf.Variable(normal(2, 2) / 2)

    def loss():
        def advance(state, x):
            with tf.control_dependencies([tf.debugging.Assert(tf.size(x) > 0, ["empty"])]):
                return tf.tanh(tf.linalg.matvec(w, state) + x)

        return tf.reduce_sum(tf.scan(advance, tf.constant(normal(3, 2))) ** 2)

    found = tf.function(lambda: hvp_tf.Hessian(loss(), [w]).matvec(V))()
    assert_close(found.numpy(), taped_product(loss, [w], V).numpy())


def test_the_wrong_place_is_named():
    model = Regression()
    with pytest.raises(hvp_tf.HvpError, match="inside a tf.function"):
        hvp_tf.hvp(model.loss(model.x, model.y), model.variables, V)
    before = model.loss(model.x, model.y)
    with pytest.raises(hvp_tf.HvpError, match="must be a graph tensor"):
        tf.function(lambda: hvp_tf.hvp(before, model.variables, V))()
    for loss in (lambda: model.loss(model.x, model.y), lambda: model.loss):
        with pytest.raises(hvp_tf.HvpError, match="from eager code"):
            tf.function(lambda loss=loss: hvp_tf.Hessian(loss(), model.variables).bind())()
    with pytest.raises(hvp_tf.HvpError, match="has its value already"):
        hvp_tf.initialize_uninitialized(variables=model.variables)
