"""One trace serves many binds, for as long as it is the model's own loss."""

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.keras import binding
from tests.keras.support import column, line, loss_of
from tests.keras.test_bind import X, Y, assert_is_hessian_of, classifier, cross_entropies
from tests.truth import assert_close

TWO = column(1, 3), column(0, 0)


def matrix(operator, *data, **options):
    return np.squeeze(spectrum.dense(operator.bind(*data, **options)))


def graph_of(bound):
    return bound.binding.setting.session.graph


@pytest.mark.parametrize("size", [None, pytest.param(4, marks=pytest.mark.thorough)])
def test_new_weights_and_rows_need_no_trace_and_no_op(keras, size, monkeypatch):
    model = classifier(keras)
    model.fit(X, Y, verbose=0)  # tf-keras rebuilds its loss in the first.
    operator = hvp_tf.keras.operator(model, variables=model.trainable_variables)
    first = operator.bind((X, Y), batch_size=size)
    before, ops = first @ np.ones(26), graph_of(first).version
    model.fit(X, Y, verbose=0)
    model.set_weights([2 * each + 0.1 for each in model.get_weights()])
    monkeypatch.setattr(keras.Model, "evaluate", lambda *_, **__: pytest.fail("That is slow."))
    for x, y in [(X[:7], Y[:7]), (-X[2:], Y[2:])]:
        bound = operator.bind((x, y), batch_size=size)
        assert_is_hessian_of(bound, lambda: tf.reduce_mean(cross_entropies(model, x, y)), model)  # noqa: B023
        assert (graph_of(bound), graph_of(bound).version) == (graph_of(first), ops)
    assert np.array_equal(first @ np.ones(26), before)


def test_each_form_of_data_and_a_damping_that_moves(keras):
    damping, (x, y), weights = tf.Variable(0.0), TWO, np.float32([2, 1])
    operator = hvp_tf.keras.operator(line(keras), damping=damping)
    for data in [(x, y), [(x[:1], y[:1]), (x[1:], y[1:])], tf.data.Dataset.from_tensors((x, y))]:
        assert_close(matrix(operator, data), 10)
    damping.assign(1)
    assert_close([matrix(operator, (x, y, weights)), matrix(operator, TWO)], [12, 11])
    assert_close(matrix(operator, TWO, sample_weight=weights), 12)
    assert_close(matrix(operator, TWO, class_weight={0: 3}), 31)


def test_it_follows_a_new_loss_and_frozen_layers(keras):
    inner = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = line(keras, before=[inner])
    operator, own = (hvp_tf.keras.operator(model, variables=v) for v in (None, [inner.kernel]))
    assert_close(matrix(operator, TWO), [[10, 20], [20, 10]])
    assert_close(matrix(own, TWO), 10)
    inner.trainable = False
    assert_close(matrix(operator, TWO), 10)
    assert operator.shape == (1, 1)
    with pytest.raises(hvp_tf.HvpError, match="not one of the model's trainable"):
        own.bind(TWO)
    model.compile("sgd", lambda y, p: (y - p) ** 4)
    assert_close(matrix(operator, TWO), 12 * 41)


def test_it_follows_statistics_a_rate_and_the_rows_shape(keras):
    norm = keras.layers.BatchNormalization(epsilon=0.0, center=False, scale=False)
    operator = hvp_tf.keras.operator(line(keras, before=[norm]))
    first = operator.bind(TWO)
    norm.moving_variance.assign([4.0])
    second = operator.bind(TWO)
    assert_close([first @ [1], second @ [1]], [[10], [2.5]], 1e-4)
    assert graph_of(first) is graph_of(second)

    dropout, ones = keras.layers.Dropout(1e-9), np.ones((1, 1, 1), np.float32)
    operator = hvp_tf.keras.operator(line(keras, before=[dropout], shape=(None, 1)), training=True)
    assert_close(matrix(operator, (ones, ones)), 2)
    assert_close(matrix(operator, (np.int32([[[1], [3]]]), np.zeros((1, 2, 1)))), 10)
    dropout.rate = 1e-3  # Too little for the comparison with `evaluate` to tell.
    assert_close(loss_of(operator.bind((ones, 0 * ones))), 0.999**-2, 1e-5)


def test_the_comparison_finds_what_no_watch_can_see(keras, tmp_path):
    for name, text in {"scale": "1", "extra": "0"}.items():
        (tmp_path / name).write_text(text)

    def read(name):
        return float((tmp_path / name).read_text())

    class Own(keras.Model):
        def test_step(self, data):
            return {"loss": super().test_step(data)["loss"] + read("extra")}

    operator = hvp_tf.keras.operator(line(keras, lambda y, p: read("scale") * (y - p) ** 2, Own))
    assert_close(matrix(operator, TWO), 10)
    (tmp_path / "scale").write_text("3")
    assert_close(matrix(operator, TWO), 30)
    (tmp_path / "extra").write_text("1")
    with pytest.raises(hvp_tf.HvpError, match="evaluate gives a loss of 16"):
        operator.bind(TWO)


def test_a_loss_that_needs_its_rows_is_traced_once_for_each_number(keras, monkeypatch):
    model = line(keras, lambda y, p: tf.reduce_sum((y - p) ** 2) / len(range(y.shape[0])))
    operator, one = hvp_tf.keras.operator(model), (column(2), column(0))
    for _ in "ab":
        assert_close([matrix(operator, TWO), matrix(operator, one)], [10, 8])
        monkeypatch.setattr(binding, "TracedModel", lambda *_: pytest.fail("It traced again."))


def test_check_inverse_and_differences(keras):
    model = line(keras, shape=(2,))
    data = np.float32([[2, 0], [0, 4]]), column(1, 1)
    operator = hvp_tf.keras.operator(model, matrix="finite_difference", damping=1)
    assert hvp_tf.check(operator, data).ok
    assert isinstance(operator.bind(data).binding.operator, hvp_tf.FiniteDifference)
    for inverse in (
        hvp_tf.Inverse(operator, damping=1).bind(data, batch_size=2),
        hvp_tf.Inverse(operator.bind(data), damping=1),
    ):
        assert_close(inverse @ [6, 18], [1, 1], 1e-2)
        assert inverse.params.names == operator.params.names


def test_bad_input(keras):
    model, operator = line(keras), hvp_tf.keras.operator
    for call, message in [
        (lambda: operator(model, damping=-1), "damping must be"),
        (lambda: operator(model, variables=[tf.Variable(1.0)]), "not one of the model's"),
        (lambda: operator(model).bind(*TWO), "put them in one tuple"),
        (lambda: operator(model).bind([TWO], batch_size=1), "whole batches"),
        (lambda: operator(model).bind([]), "empty"),
        (lambda: operator(model).bind((*TWO, [1, 1]), sample_weight=[1, 1]), "already"),
        (lambda: operator(model).matvec([1]), r"bind\(data\)"),
        (
            lambda: hvp_tf.HessianFree(len, model.weights, preconditioner=operator(model)),
            "function",
        ),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_a_new_penalty_counts_even_where_it_is_zero():
    keras = pytest.importorskip("keras", minversion="3")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    hessian, data = hvp_tf.keras.operator(model), (np.zeros((4, 1)), np.zeros((4, 1)))
    assert (hessian.bind(data) @ [0, 1]).tolist() == [0, 2]
    model.layers[0].bias.regularizer = keras.regularizers.L2(1.0)
    assert (hessian.bind(data) @ [0, 1]).tolist() == [0, 4]
