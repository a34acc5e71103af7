import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from hvp_tf import spectrum
from tests.eager.support import flat, taped_product
from tests.keras.support import loss_of
from tests.truth import IS_TF1, assert_close, normal

X, Y = normal(12, 3, dtype=np.float32), np.arange(12) % 2


def classifier(keras, loss="sparse_categorical_crossentropy", **options):
    layers = keras.layers
    hidden = layers.Dense(4, "tanh", name="hidden", **options)
    model = keras.Sequential([keras.Input((3,)), hidden, layers.Dense(2, "softmax", name="head")])
    if loss:
        model.compile(loss=loss)
    return model


def assert_is_hessian_of(bound, loss, model, tolerance=1e-4):
    v = normal(bound.shape[0])
    assert_close(bound @ v, taped_product(loss, model.trainable_variables, v).numpy(), tolerance)


def cross_entropies(model, x=X, y=Y):
    return -tf.math.log(tf.gather(model(x), y, batch_dims=1))


def test_plain_arrays_need_no_evaluate_unless_the_model_has_its_own_step(keras, monkeypatch):
    class Stepping(keras.Sequential):
        def test_step(self, data):
            return super().test_step(data)

    calls, evaluate = [], keras.Model.evaluate
    monkeypatch.setattr(
        keras.Model, "evaluate", lambda *a, **k: calls.append(1) or evaluate(*a, **k)
    )
    model = classifier(keras)
    hvp_tf.keras.bind(model, X, Y)
    assert not calls
    own = Stepping([keras.Input((3,)), model])
    hvp_tf.keras.bind(model, tf.constant(X), Y)
    assert len(calls) == 1
    own.compile(loss=model.loss)
    hvp_tf.keras.bind(own, X, Y)
    assert len(calls) > 1


def test_regularisers_weights_and_batches(keras):
    model = classifier(keras, kernel_regularizer=keras.regularizers.L2(0.1))
    weights = np.float32(np.arange(12) / 6)

    def loss():
        penalty = 0.1 * tf.reduce_sum(tf.square(model.layers[0].kernel))
        return tf.reduce_mean(weights * cross_entropies(model)) + penalty

    bound = hvp_tf.keras.bind(model, X, Y, sample_weight=weights, batch_size=5)
    assert_is_hessian_of(bound, loss, model)
    assert_close(loss_of(bound), model.evaluate(X, Y, sample_weight=weights, verbose=0), 1e-5)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y, weights)).shuffle(12).batch(7)
    assert_is_hessian_of(hvp_tf.keras.bind(model, dataset), loss, model)
    assert list(spectrum.layers(bound)) == ["hidden", "head"]
    assert list(spectrum.layers(bound, by_variable=True))[:2] == ["hidden/kernel", "hidden/bias"]


def test_several_inputs_and_outputs_and_a_submodel(keras):
    layers, inputs = keras.layers, {name: keras.Input((3,), name=name) for name in "ab"}
    shared = keras.Sequential([layers.Dense(2, "tanh", name="inner")], name="shared")
    h = layers.Multiply()([shared(each) for each in inputs.values()])
    model = keras.Model(inputs, [layers.Dense(1, name=name)(h) for name in ("p", "q")])
    model.compile(loss={"p": "mse", "q": "log_cosh"}, loss_weights={"p": 1.0, "q": 3.0})
    x, y = {"a": X, "b": X[::-1]}, {"p": X[:, :1], "q": X[:, 1:2]}

    def loss(weight=3.0):
        p, q = model(x)
        return tf.reduce_mean((p - y["p"]) ** 2 + weight * tf.math.log(tf.cosh(q - y["q"])))

    bound = hvp_tf.keras.bind(model, x, y)
    assert_is_hessian_of(bound, loss, model)
    assert list(spectrum.layers(bound)) == ["shared/inner", "p", "q"]
    other = hvp_tf.keras.bind(model, x, y, loss={"q": "log_cosh", "p": "mse"})
    assert_is_hessian_of(other, lambda: loss(1.0), model)


def test_gauss_newton_and_empirical_fisher(keras):
    model = classifier(keras)
    variables, (hidden, head) = model.trainable_variables, model.layers
    with tf.GradientTape(persistent=True) as tape:
        logits = tf.unstack(tf.reshape(hidden(X) @ head.kernel + head.bias, [-1]))
        losses = tf.unstack(cross_entropies(model))
    jacobian = np.reshape([flat(tape.gradient(each, variables)) for each in logits], (12, 2, -1))
    gradients = np.array([flat(tape.gradient(each, variables)) for each in losses])
    heads = [np.diag(p) - np.outer(p, p) for p in model(X).numpy()]
    for matrix, expected in {
        "gauss_newton": np.einsum("nai,nab,nbj->ij", jacobian, heads, jacobian) / 12,
        "empirical_fisher": gradients.T @ gradients / 12,
    }.items():
        assert_close(spectrum.dense(hvp_tf.keras.bind(model, X, Y, matrix=matrix)), expected, 1e-4)


def test_masked_steps_do_not_count(keras):
    layers = keras.layers
    stack = [keras.Input((3,)), layers.Embedding(4, 2, mask_zero=True), layers.Dense(2, "softmax")]
    model, x, y = keras.Sequential(stack), np.array([[1, 2, 0], [3, 0, 0]]), np.eye(2, 3, dtype=int)
    model.compile(loss="sparse_categorical_crossentropy")
    for matrix in ("hessian", "empirical_fisher"):
        bound = hvp_tf.keras.bind(model, x, y, matrix=matrix)
        assert_close(loss_of(bound), model.evaluate(x, y, verbose=0), 1e-5)
        assert not (bound @ np.ones(bound.shape[0]))[:2].any()  # The padding's embedding.


def test_losses_of_the_models_own(keras):
    class Energy(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, "tanh", activity_regularizer="l2")

        def call(self, x):
            return self.dense(x)

    class Denoiser(Energy):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return tf.reduce_mean((y_pred - x[:, :2]) ** 4)

    model = Energy()
    model(X)
    assert_is_hessian_of(hvp_tf.keras.bind(model, X), lambda: (model(X), model.losses)[1][0], model)
    with_loss = hvp_tf.keras.bind(model, X, X[:, :2], loss="mse")
    assert_is_hessian_of(
        with_loss, lambda: tf.reduce_mean((model(X) - X[:, :2]) ** 2) + model.losses[0], model
    )
    own = Denoiser()
    own(X)
    assert_is_hessian_of(hvp_tf.keras.bind(own, X), lambda: own.compute_loss(X, None, own(X)), own)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(keras, policy):
    model, plain = classifier(keras, dtype=policy), classifier(keras)
    plain.set_weights(model.get_weights())
    bound = hvp_tf.keras.bind(model, X, Y)
    assert bound.dtype == np.float32
    assert_is_hessian_of(bound, lambda: tf.reduce_mean(cross_entropies(plain)), plain, 3e-2)


def test_bad_input(keras):
    model, bind = classifier(keras), hvp_tf.keras.bind
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    for call, message in [
        (lambda: bind(model, X), "needs targets"),
        (lambda: bind(model, X, Y[:3]), "equally many rows"),
        (lambda: bind(model, X[:0], Y[:0]), "at least one"),
        (lambda: bind(model, dataset, Y), "leave out y"),
        (lambda: bind(model, X[:, :2], Y), "fails on a batch"),
        (lambda: bind(model, X, Y, matrix="fisher"), "matrix must be"),
        (lambda: bind(classifier(keras, None, kernel_regularizer="l2"), X, Y), "has no loss"),
        (lambda: bind(keras.Sequential([keras.layers.Dense(1)]), X, Y), "build it"),
        (lambda: bind(model.layers[0], X, Y), "Expected a Keras model"),
        (tf.function(lambda: bind(model, X, Y)), "outside any graph"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()


def test_the_callback(keras, tmp_path):
    model, plain = classifier(keras), classifier(keras)
    plain.set_weights(model.get_weights())
    callback = hvp_tf.keras.CurvatureCallback(X, Y, every_epochs=2, log_dir=tmp_path)
    options = {"epochs": 3, "shuffle": False, "verbose": 0}
    history = model.fit(X, Y, callbacks=[callback], **options).history
    assert history["loss"] == plain.fit(X, Y, **options).history["loss"]
    values = np.linalg.eigvalsh(spectrum.dense(hvp_tf.keras.bind(model, X, Y)))
    assert np.isnan(history["sharpness"]).tolist() == [False, True, False]
    assert_close([history["sharpness"][2], history["trace"][2]], [values[-1], values.sum()], 1e-3)
    (file,) = tmp_path.iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    logged = {(e.step, v.tag): v.simple_value for e in events for v in e.summary.value}
    assert_close(logged[2, "curvature/sharpness"], history["sharpness"][2])


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_weights_loaded_in_a_graph_are_the_ones_that_are_initialised(keras, tmp_path):
    model = classifier(keras)
    model.save(tmp_path / "model.keras")
    trained = hvp_tf.FlatParams(model.trainable_variables).get()
    with tf.Graph().as_default(), tf.compat.v1.Session():
        loaded, built = keras.saving.load_model(tmp_path / "model.keras"), classifier(keras)
        values = hvp_tf.FlatParams(built.weights).unflatten(2 * trained)
        built.set_weights([0 * each for each in values])
        built.set_weights(values)
        built.layers[1].bias.assign([7.0, 7.0])  # The user's own op, which is not ours to run.
        hvp_tf.initialize_uninitialized()
        assert np.array_equal(hvp_tf.FlatParams(loaded.trainable_variables).get(), trained)
        assert np.array_equal(hvp_tf.FlatParams(built.trainable_variables).get(), 2 * trained)


@pytest.mark.skipif(not IS_TF1, reason="It is about TensorFlow 1")
def test_tensorflow_1_is_told_so():
    with pytest.raises(hvp_tf.HvpError, match="needs TensorFlow 2"):
        hvp_tf.keras.bind(tf.keras.Sequential(), X, Y)
