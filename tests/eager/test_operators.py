"""Operators whose loss is a function of a batch."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import hvp_tf
from hvp_tf import methods, spectrum
from tests.eager.support import Regression, needs_eager
from tests.truth import assert_close, normal

pytestmark = needs_eager
V = normal(4, seed=3)


def dataset_of(model, size=4):
    return tf.data.Dataset.from_tensor_slices((model.x, model.y)).batch(size)


def test_flat_params():
    params = hvp_tf.FlatParams([tf.Variable([[1.0, 2.0]]), tf.Variable(3.0)])
    assert params.get().tolist() == [1, 2, 3]
    params.set(np.array([4, 5, 6]))
    with pytest.raises(hvp_tf.HvpError, match="must have shape"):
        params.set([0, 0])
    assert [v.numpy().tolist() for v in params] == [[[4, 5]], 6]
    parts = params.unflatten(tf.constant([7.0, 8.0, 9.0]))
    assert params.flatten(parts).numpy().tolist() == [7, 8, 9]
    assert params.names == ["Variable", "Variable_1"]


def test_each_form_of_data_with_one_trace():
    model = Regression()
    hessian, (x, y) = hvp_tf.Hessian(model.loss, model.variables), (model.x, model.y)
    for data in (
        (x, y),
        (tf.constant(x), y.tolist()),
        [(x[:7], y[:7]), (x[7:], y[7:]), (x[:0], y[:0])],
        dataset_of(model),
        dataset_of(model).unbatch().shuffle(10).batch(3),
        hvp_tf.Batches(dataset_of(model)),
        hvp_tf.Batches([(x, y), (x, y)], weights=[0.25, 0.75], reduction="sum"),
    ):
        assert_close(hessian.bind(data) @ V, model.truth()["hessian"] @ V)
    assert model.traces == 1


def test_each_operator():
    model = Regression()
    variables, truth, data = model.variables, model.truth(), dataset_of(model)
    hessian, damping = hvp_tf.Hessian(model.loss, variables), tf.Variable(np.float64(2))
    gauss_newton = hvp_tf.GaussNewton(model.loss, variables, outputs=model.outputs, damping=damping)
    damped = truth["gauss_newton"] + 2 * np.eye(4)
    for operator, expected in [
        (gauss_newton, damped),
        (hvp_tf.Fisher(model.loss, variables), truth["hessian"]),
        (hvp_tf.EmpiricalFisher(model.losses, variables), truth["empirical_fisher"]),
        (hvp_tf.FiniteDifference(model.loss, params=variables), truth["hessian"]),
        ((hessian - 2 * gauss_newton).block([model.w]), (truth["hessian"] - 2 * damped)[:3, :3]),
        (hessian.block([model.b, model.w]), np.roll(truth["hessian"], 1, (0, 1))),
        (
            hvp_tf.Inverse(gauss_newton, damping=1, tolerance=1e-9),
            np.linalg.inv(damped + np.eye(4)),
        ),
    ]:
        assert_close(spectrum.dense(operator.build().bind(data)), expected)
    damping.assign(0)
    assert_close(gauss_newton.bind(data) @ V, truth["gauss_newton"] @ V)
    jacobian = hvp_tf.Jacobian(model.outputs, variables).bind(data)
    assert_close(jacobian.T @ (jacobian @ V), 10 * truth["gauss_newton"] @ V)
    assert hvp_tf.check(hessian, data).ok
    assert list(spectrum.layers(hessian.bind(data))) == ["Variable", "Variable_1"]


def test_outputs_are_found_through_a_loop_and_dropout_but_not_if_they_differ():
    w, x = tf.Variable(normal(2, 2)), normal(3, 2)

    def network(x, scale=1.0):
        states = tf.scan(lambda state, row: tf.tanh(scale * tf.linalg.matvec(w, state) + row), x)
        return tf.nn.dropout(states, 1e-12)

    def loss(x):
        return tf.reduce_sum(network(x) ** 2) / 2

    with tf.GradientTape(persistent=True) as tape:
        outputs = tf.unstack(tf.reshape(network(x), [-1]))
    jacobian = np.array([np.ravel(tape.gradient(each, w)) for each in outputs])
    found = hvp_tf.GaussNewton(loss, [w], outputs=network).bind(x) @ V
    assert_close(found, jacobian.T @ jacobian @ V)
    with pytest.raises(hvp_tf.HvpError, match="not computed from the output"):
        hvp_tf.GaussNewton(loss, [w], outputs=lambda x: network(x, 2.0)).bind(x)


def test_a_bound_operator_stays_one_matrix():
    model, scale = Regression(), tf.Variable(np.float64(1), trainable=False)
    hessian = hvp_tf.Hessian(lambda x, y: scale * model.loss(x, y), model.variables)
    bounds = [hessian.bind((model.x, model.y)), hessian.bind(dataset_of(model))]
    before = model.truth()["hessian"]
    model.w.assign(V[:3])
    scale.assign(5)
    model.x[:] += 1
    assert_close(hessian.bind((model.x, model.y)) @ V, 5 * model.truth()["hessian"] @ V)
    for bound in bounds:
        assert_close(spectrum.dense(bound), before)


def test_draws_are_fixed_and_state_is_left_alone():
    model, generator = Regression(), tf.random.Generator.from_seed(1)
    calls, state = tf.Variable(np.float64(1), trainable=False), generator.state.numpy()

    def counted(x, y):
        calls.assign_add(1)
        calls.assign(3 * calls)
        return calls * model.loss(x, y)

    def noisy(x, y):
        return model.loss(tf.nn.dropout(x, 0.5), y + generator.normal(tf.shape(y), dtype=y.dtype))

    bound = hvp_tf.Hessian(counted, model.variables).bind((model.x, model.y))
    assert_close(bound @ V, 6 * model.truth()["hessian"] @ V)
    hessian = hvp_tf.Hessian(noisy, model.variables)
    bound = hessian.bind(dataset_of(model))
    assert_close(bound @ V, spectrum.dense(bound).T @ V)
    assert hvp_tf.check(hessian, (model.x, model.y)).ok
    assert (calls.numpy(), generator.state.numpy().tolist()) == (1, state.tolist())


def test_a_read_after_a_write_that_cannot_be_followed_is_refused():
    w, count = tf.Variable(1.0), tf.Variable(1.0, trainable=False)
    for write in (lambda: w.assign(2.0), tf.function(lambda: count.assign(2.0))):

        def loss(write=write):
            write()
            return count * w**3

        with pytest.raises(hvp_tf.UnsupportedOpError, match="update op writes"):
            hvp_tf.Hessian(loss, [w]).bind()
    assert (w.numpy(), count.numpy()) == (1, 1)


def test_python_control_flow_tables_constants_and_custom_gradients():
    w, big = tf.Variable([1.0, 2.0]), tf.ones([1000])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 0]), 0)

    @tf.custom_gradient
    def cube(x):
        square = x * x
        return square * x, lambda seed: 3 * square * seed

    @tf.function
    def loss(batch):
        total = 0.0
        for word in batch["words"]:
            if word != "skip":
                total += cube(tf.gather(w, table.lookup(word)))
        return total * tf.reduce_mean(big)

    bound = hvp_tf.Hessian(loss, [w]).bind({"words": np.array(["a", "skip", "a", "b"])})
    assert spectrum.dense(bound).tolist() == [[6, 0], [0, 24]]


def test_a_size_that_changes_is_left_open():
    w, shapes = tf.Variable(1.0), []

    def loss(x):
        shapes.extend([] if tf.executing_eagerly() else [x.shape.as_list()])
        return tf.reduce_sum(x) * w**2

    hessian = hvp_tf.Hessian(loss, [w])
    assert [(hessian.bind(np.ones((2, n))) @ [1])[0] for n in (1, 2, 3, 1)] == [4, 8, 12, 4]
    assert shapes == [[None, 1], [None, None]]


def test_objective():
    model = Regression()
    model.y = np.tanh(model.x @ V[:3] / 2 + 0.1)
    objective = methods.Objective(model.loss, model.variables)
    bound, start = objective.bind(dataset_of(model)), objective.params.get()
    assert_close(bound.hessp(start, V), model.truth()["hessian"] @ V)
    fit = scipy.optimize.minimize(bound.value, 0 * start, jac=bound.gradient, tol=1e-12)
    assert_close(fit.x, [*V[:3] / 2, 0.1], 1e-5)
    assert np.array_equal(objective.params.get(), start)


def test_bad_input():
    model = Regression()
    x, y, hessian = model.x, model.y, hvp_tf.Hessian(model.loss, model.variables)
    shuffled = hvp_tf.Batches(dataset_of(model, 5).unbatch().shuffle(10, seed=0).batch(5))
    before, over = model.loss(x, y), lambda loss: hvp_tf.Hessian(loss, model.variables)
    for call, message in [
        (lambda: hessian.bind(x, y), "put them in one tuple"),
        (lambda: hessian.bind([x, y]), "Put the arrays of one batch in a tuple"),
        (lambda: hessian.bind([]), "empty"),
        (lambda: hessian.bind(iter([(x, y)])), "iterated many times"),
        (lambda: hessian.bind(dataset_of(model).repeat()), "no end"),
        (lambda: hessian.bind(shuffled) @ V, "Turn shuffling off"),
        (lambda: hessian.bind((tf.ragged.constant([[1], []]), y)), "RaggedTensor"),
        (lambda: hessian.matvec(V), r"bind\(data\)"),
        (lambda: over(lambda x, y: model.loss(x, y) / len(x)).bind((x, y)), r"tf.shape\(x\)\[0\]"),
        (lambda: over(lambda: before).bind(), "none of the variables"),
        (lambda: over(model.losses).bind((x, y)) @ V, "one number"),
        (lambda: hvp_tf.GaussNewton(model.loss, model.variables, outputs=before), "a function"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_an_operator_of_functions_is_whole():
    class Noted:
        note = "mixed in"

    class Own(Noted, hvp_tf.Hessian):
        def __init__(self, model):
            super().__init__(model.loss, model.variables, damping=2.0)
            self.data = model.x, model.y

        def bind(self):
            return super().bind(self.data)

    model = Regression()
    own, fisher = Own(model), hvp_tf.EmpiricalFisher(model.losses, model.variables)
    assert isinstance(own, Own)
    assert isinstance(fisher, hvp_tf.GaussNewton)
    assert_close(own.bind() @ V, model.truth()["hessian"] @ V + 2 * V)
    assert own.block([model.b]).bind().shape == (1, 1)
    loss = float(model.loss(*own.data))
    for operator, scale, damping in [(own, 1, 2), (fisher, 1, 0), (3 * own - fisher, 2, 6)]:
        assert_close([float(operator.loss(*own.data)), operator.damping], [scale * loss, damping])
    assert hvp_tf.Jacobian(model.outputs, model.variables).shape == (None, 4)


def test_a_later_bind_leaves_an_earlier_operator_its_table():
    table, w = (
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0),
        tf.Variable([1.0]),
    )
    hessian = hvp_tf.Hessian(lambda k: tf.reduce_mean(table.lookup(k)) * w[0] ** 2 / 2, [w])
    keys = np.arange(2)
    earlier = hessian.bind([keys, keys])
    table.insert(keys, [5.0, 5.0])
    assert [hessian.bind(keys) @ [1], earlier @ [1]] == [5, 1]
