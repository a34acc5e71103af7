"""Laplace and influence, against closed forms and dense float64 algebra."""

import importlib

import numpy as np
import pytest
from scipy import optimize, special, stats

import hvp_tf
from tests import truth
from tests.truth import assert_close, normal

SLOW = pytest.mark.slow


@pytest.fixture
def keras(keras):
    floats = keras.backend.floatx()
    keras.backend.set_floatx("float64")
    policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy("float64")
    yield keras
    keras.backend.set_floatx(floats)
    keras.mixed_precision.set_global_policy(policy)


def sequential(keras, shape, layers, loss):
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile("sgd", loss)
    return model


def jacobian_of(model, x):
    """[row, output, parameter], and the outputs."""
    params = hvp_tf.FlatParams(model.trainable_variables)
    start = params.get()

    def outputs(flat):
        params.set(flat)
        return np.array(model(x))

    found = truth.jacobian(outputs, start)
    return found.reshape(len(x), -1, len(start)), outputs(start)


def regression(keras, rows=20):
    """Fitted for a prior of 2 and a noise of 0.5."""
    x, model = normal(rows, 3), sequential(keras, (3,), [keras.layers.Dense(1)], "mse")
    a, y = np.c_[x, np.ones(rows)], x @ [1, -2, 0] + normal(rows, seed=1) / 2
    covariance = np.linalg.inv(4 * a.T @ a + 2 * np.eye(4))
    theta = 4 * covariance @ a.T @ y
    model.set_weights([theta[:3, None], theta[3:]])
    return model, x, y, covariance


@pytest.mark.parametrize("exact", [False, True])
def test_a_linear_regression_has_its_closed_form(keras, exact):
    model, x, y, covariance = regression(keras)
    laplace = hvp_tf.keras.Laplace(model, x, y, prior=2, noise=0.5, exact=exact, batch_size=7)
    new, a, mean = (
        normal(3, 3, seed=2),
        np.c_[x, np.ones(20)],
        np.array(model(normal(3, 3, seed=2))),
    )
    model.set_weights([0 * each for each in model.get_weights()])
    found, b = laplace.predict(new), np.c_[new, np.ones(3)]
    assert_close(found.mean, mean)
    assert_close(found.variance, np.diag(b @ covariance @ b.T)[:, None])
    marginal = stats.multivariate_normal(cov=a @ a.T / 2 + np.eye(20) / 4)
    assert_close(laplace.log_evidence, marginal.logpdf(y))
    assert laplace.log_evidence_error == 0


def test_the_closed_form_holds_on_many_rows(keras):
    model, x, y, covariance = regression(keras, rows=2**15 + 2)
    found, a = hvp_tf.keras.Laplace(model, x, y, prior=2, noise=0.5), np.c_[x[:3], np.ones(3)]
    assert_close(found.predict(x[:3]).variance[:, 0], np.diag(a @ covariance @ a.T))


@pytest.mark.parametrize("given", [{}, {"prior": 3.0}, {"noise": 0.7}])
def test_what_is_not_given_maximises_the_evidence(keras, given):
    model, x, y, _ = regression(keras)
    a, theta = np.c_[x, np.ones(20)], np.hstack([np.ravel(w) for w in model.get_weights()])

    def minus_evidence(logs):
        prior, noise = {**dict(zip(("prior", "noise"), np.exp(logs))), **given}.values()
        volume = np.linalg.slogdet(a.T @ a / noise**2 / prior + np.eye(4))[1]
        return (prior * theta @ theta + volume) / 2 - stats.norm(a @ theta, noise).logpdf(y).sum()

    laplace = hvp_tf.keras.Laplace(model, x, y, **given)
    best = optimize.minimize(minus_evidence, [0, 0], tol=1e-9).fun
    assert_close(
        [-laplace.log_evidence, minus_evidence(np.log([laplace.prior, laplace.noise]))], [best] * 2
    )


def classifier(keras, **options):
    layers = [
        keras.layers.Conv1D(2, 2, activation="tanh", **options),
        keras.layers.Flatten(),
        keras.layers.Dense(3),
    ]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model, x, y = sequential(keras, (3, 1), layers, loss), normal(7, 3, 1), np.arange(7) % 3
    jacobian, z = jacobian_of(model, x)
    p = special.softmax(z, 1)
    hessians = p[:, :, None] * np.eye(3) - p[:, :, None] * p[:, None]
    curvatures = np.einsum("nci,ncd,ndj->nij", jacobian, hessians, jacobian)
    return model, x, y, jacobian, z, curvatures, np.einsum("nci,nc->ni", jacobian, p - np.eye(3)[y])


def test_a_classifiers_posterior(keras):
    model, x, y, jacobian, z, curvatures, _ = classifier(keras, kernel_regularizer="l2")
    squashed = keras.Sequential([keras.Input((3, 1)), model, keras.layers.Softmax()])
    squashed.compile("sgd", "sparse_categorical_crossentropy")
    weights = np.arange(7.0)
    options = {"prior": 0.5, "exact": True, "tolerance": 1e-10, "sample_weight": weights}
    laplace = hvp_tf.keras.Laplace(squashed, x, y, **options)
    precision = np.tensordot(weights, curvatures, 1) + 0.5 * np.eye(21)
    variance = np.einsum("nci,ij,ncj->nc", jacobian, np.linalg.inv(precision), jacobian)
    assert_close(laplace.predict(x).variance, variance)
    assert_close(
        laplace.probabilities(x), special.softmax(z / np.sqrt(1 + np.pi * variance / 8), 1)
    )
    fit = weights @ special.log_softmax(z, 1)[np.arange(7), y]
    length = sum(np.sum(w**2) for w in model.get_weights())
    assert_close(laplace.log_evidence, fit - length / 4 - np.linalg.slogdet(2 * precision)[1] / 2)


def test_exact_influence(keras):
    model, x, y, _, _, curvatures, slopes = classifier(keras, kernel_regularizer="l2")
    inverse = np.linalg.inv(curvatures.mean(0) + np.diag(np.repeat([0.12, 0.1], [4, 17])))
    expected = slopes @ inverse @ slopes.T / 7
    options = {"damping": 0.1, "exact": True, "tolerance": 1e-10}
    assert_close(hvp_tf.keras.influence(model, x, y, **options), np.diag(expected))
    found = hvp_tf.keras.influence(model, x, y, queries=(x[4:], y[4:]), batch_size=3, **options)
    assert_close(found, expected[4:])


def test_the_approximations_invert_kronecker(keras):
    model, x, y, jacobian, _, _, slopes = classifier(keras)
    operator = hvp_tf.keras.operator(model, matrix="gauss_newton")
    matrix = hvp_tf.spectrum.dense(hvp_tf.Kronecker(operator).bind((x, y)))
    inverse = np.linalg.inv(matrix + np.trace(matrix) / 210 * np.eye(21))
    expected = slopes @ inverse @ slopes.T / 7
    assert_close(hvp_tf.keras.influence(model, x, y), np.diag(expected))
    assert_close(hvp_tf.keras.influence(model, x, y, queries=(x[:2], y[:2])), expected[:2])
    inverse = np.linalg.inv(7 * matrix + np.eye(21))
    variance = hvp_tf.keras.Laplace(model, x, y, prior=1).predict(x).variance
    assert_close(variance, np.einsum("nci,ij,ncj->nc", jacobian, inverse, jacobian))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_influence_predicts_a_refit(keras, reduction):
    model, x, y, _ = regression(keras, rows=400)
    a = np.c_[x, np.ones(400)]
    theta, without = (np.linalg.lstsq(a[n:], y[n:], rcond=None)[0] for n in (0, 1))
    model.set_weights([theta[:3, None], theta[3:]])
    loss, y = keras.losses.MeanSquaredError(reduction=reduction), y[:, None]
    found = hvp_tf.keras.influence(model, x, y, queries=(x[:3], y[:3]), damping=0, loss=loss)
    before, after = ((a[:3] @ each - y[:3, 0]) ** 2 for each in (theta, without))
    assert_close(found[:, 0], after - before, 0.04)


@pytest.mark.parametrize("is_recurrent", [False, pytest.param(True, marks=SLOW)])
def test_masks_and_recurrent_layers(keras, is_recurrent):
    layers = keras.layers
    middle = layers.SimpleRNN(1, return_sequences=True) if is_recurrent else layers.Dense(1, "tanh")
    stack = [layers.Embedding(3, 1, mask_zero=not is_recurrent), middle, layers.Dense(2)]
    model = sequential(keras, (2,), stack, "mse")
    x, y = np.array([[1, 2], [2, 0], [1, 1]] * 6), normal(18, 2, 2)
    jacobian, _ = jacobian_of(model, x)
    seen = jacobian.reshape(18, 2, 2, -1)[(x > 0) | is_recurrent].reshape(-1, 9 + is_recurrent)
    laplace = hvp_tf.keras.Laplace(model, x, y, prior=1, noise=1, exact=True, tolerance=1e-10)
    inverse = np.linalg.inv(seen.T @ seen + np.eye(9 + is_recurrent))
    expected = np.einsum("nci,ij,ncj->nc", jacobian, inverse, jacobian)
    assert_close(laplace.predict(x[:3]).variance.reshape(3, 4), expected[:3])


def test_kronecker_takes_the_options_of_bind_and_preconditions_a_generator(keras):
    model, x, y, _ = regression(keras)
    operator, a = hvp_tf.keras.operator(model, matrix="gauss_newton"), np.c_[x, np.ones(20)]
    near, expected = hvp_tf.Kronecker(operator), np.linalg.inv(a.T @ a / 10)
    assert_close(hvp_tf.Inverse(near).bind((x, y), batch_size=7) @ np.eye(4), expected)
    inverse = hvp_tf.Inverse(operator, preconditioner=near, max_iterations=1)
    batches = ((x[i::2], y[i::2]) for i in (0, 1))
    assert_close(inverse.bind(batches) @ np.ones(4), expected.sum(1))


def test_what_is_refused(keras):
    model, x, y, _ = regression(keras)
    for options, words in [
        ({"loss": "mae"}, "is a likelihood"),
        ({"loss": "binary_crossentropy"}, "from_logits=True"),
        ({"loss": "binary_crossentropy", "noise": 1}, "Only a regression"),
        ({"prior": 0}, "prior"),
        ({"loss": "unknown"}, "is a likelihood"),
        ({"sample_weight": -np.ones(20)}, "0 or more"),
        ({"sample_weight": np.ones((20, 2))}, "squeeze"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=words):
            hvp_tf.keras.Laplace(model, x, y > 0, **options)
    model.set_weights([0 * each for each in model.get_weights()])
    with pytest.raises(hvp_tf.HvpError, match="no maximum"):
        hvp_tf.keras.Laplace(model, x, y)
    layers = [keras.layers.Dense(2, activity_regularizer="l2"), keras.layers.Dense(1)]
    with pytest.raises(hvp_tf.HvpError, match="outputs alone"):
        hvp_tf.keras.influence(sequential(keras, (3,), layers, "mse"), x, y)


def test_predict_takes_what_the_model_takes_or_refuses(keras):
    layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model, new = sequential(keras, (None, 2), layers, "mse"), normal(2, 5, 2)
    laplace = hvp_tf.keras.Laplace(model, normal(6, 3, 2) > 0, normal(6), prior=1, noise=1)
    assert_close(laplace.predict(new).mean, np.array(model(new)))
    with pytest.raises(hvp_tf.HvpError, match="in one form"):
        laplace.predict([new, new])


def test_shuffled_rows_are_refused_where_each_has_a_result(keras):
    model, x, y, _ = regression(keras)
    data = importlib.import_module("tensorflow").data.Dataset.from_tensor_slices((x, y))
    shuffled = data.shuffle(20).batch(8)
    laplace = hvp_tf.keras.Laplace(model, shuffled)
    assert_close(laplace.predict(data.batch(8)).mean, np.array(model(x)))
    for call in (laplace.predict, lambda rows: hvp_tf.keras.influence(model, rows)):
        with pytest.raises(hvp_tf.HvpError, match="shuffling off"):
            call(shuffled)


def test_a_sigmoid_may_be_squeezed(keras):
    layers = [keras.layers.Dense(1, "sigmoid"), keras.layers.Reshape(())]
    model, x = sequential(keras, (3,), layers, "binary_crossentropy"), normal(5, 3)
    p, a = np.array(model(x)), np.c_[x, np.ones(5)]
    expected = np.diag(a @ np.linalg.solve(a.T * p * (1 - p) @ a + np.eye(4), a.T))
    laplace = hvp_tf.keras.Laplace(model, x, x[:, 0] > 0, prior=1, exact=True)
    assert_close(laplace.predict(x).variance, expected, 1e-5)


@pytest.mark.parametrize("most_dense", [2048, 0])
def test_float32_survives_a_weak_prior(keras, monkeypatch, most_dense):
    monkeypatch.setattr("hvp_tf.keras.laplace._MOST_DENSE", most_dense)
    keras.backend.set_floatx("float32")
    model = sequential(keras, (20,), [keras.layers.Dense(1, dtype="float32")], "mse")
    x, new = np.float32(normal(8, 20)), np.float32(normal(2, 20, seed=1))
    y, a, b = np.array(model(x)), np.c_[x, np.ones(8)], np.c_[new, np.ones(2)]
    laplace = hvp_tf.keras.Laplace(model, x, y, prior=1e-4, noise=1, exact=True)
    precision = a.T @ a + 1e-4 * np.eye(21)
    expected = np.diag(b @ np.linalg.solve(precision, b.T))
    assert_close(laplace.predict(new).variance[:, 0], expected, 1e-3)
    if most_dense:
        rest = 1e-4 * np.sum(model.get_weights()[0] ** 2) + np.linalg.slogdet(precision * 1e4)[1]
        assert_close(laplace.log_evidence, -4 * np.log(2 * np.pi) - rest / 2, 1e-5)


@pytest.mark.parametrize("kind", ["BatchNormalization", "Dropout", "GaussianNoise"])
def test_layers_that_stay_in_training_are_refused(keras, kind):
    inputs, rate = keras.Input((3,)), [] if kind == "BatchNormalization" else [0.2]
    layer = getattr(keras.layers, kind)(*rate)

    class Training(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layer

        def call(self, x):
            return self.inner(x, training=True)

    model = keras.Model(inputs, keras.layers.Dense(1)(Training()(inputs)))
    model.compile("sgd", "mse")
    head = model.layers[-1].trainable_variables
    for call in (hvp_tf.keras.Laplace, hvp_tf.keras.influence):
        with pytest.raises(hvp_tf.HvpError, match="training=True"):
            call(model, normal(9, 3), normal(9, 1), variables=head)


def test_a_sure_mistake_counts_in_full_behind_a_reshape(keras):
    """Keras clips the probabilities wherever it does not see their logits."""
    layers = [keras.layers.Dense(2, "softmax", use_bias=False), keras.layers.Reshape((1, 2))]
    model = sequential(keras, (1,), layers, "sparse_categorical_crossentropy")
    model.set_weights([np.array([[20.0, -20.0]])])
    laplace = hvp_tf.keras.Laplace(model, np.ones((2, 1)), np.array([[0], [1]]), prior=1)
    assert_close(laplace.log_evidence, -40 - 400)
    assert_close(laplace.predict(np.ones((1, 1))).mean, [[[20, -20]]])


def test_influence_refuses_logits_whose_rows_are_steps(keras):
    tf = importlib.import_module("tensorflow")
    flat = keras.layers.Lambda(
        lambda z: tf.reshape(tf.nn.softmax(tf.reshape(z, [-1, 3])), [-1, 2, 3]), (2, 3)
    )
    loss = "sparse_categorical_crossentropy"
    model = sequential(keras, (2, 1), [keras.layers.Dense(3), flat], loss)
    x, y = normal(5, 2, 1), np.arange(10).reshape(5, 2) % 3
    with pytest.raises(hvp_tf.HvpError, match="rows first"):
        hvp_tf.keras.influence(model, x, y)
    variance = hvp_tf.keras.Laplace(model, x, y, prior=1).predict(x).variance
    plain = keras.Sequential([keras.Input((2, 1)), model.layers[0], keras.layers.Softmax()])
    expected = hvp_tf.keras.Laplace(plain, x, y, prior=1, loss=loss).predict(x).variance
    assert_close(variance, expected)


def test_a_softmax_inside_time_distributed(keras):
    dense, loss = keras.layers.Dense(3, "softmax"), "sparse_categorical_crossentropy"
    model = sequential(keras, (2, 1), [keras.layers.TimeDistributed(dense)], loss)
    x, y = normal(5, 2, 1), np.arange(10).reshape(5, 2) % 3
    steps = sequential(keras, (1,), [keras.layers.Dense(3, "softmax")], loss)
    steps.set_weights(model.get_weights())
    found, expected = (
        hvp_tf.keras.Laplace(*each, prior=1, exact=True).predict(each[1]).variance
        for each in ((model, x, y), (steps, x.reshape(10, 1), y.ravel()))
    )
    assert_close(found, expected.reshape(5, 2, 3))


def test_a_layer_that_needs_its_sizes_gets_them(keras):
    class Positions(keras.layers.Layer):
        def call(self, x):
            return x + np.arange(x.shape[1] or 1.0)[:, None]

    layers = [Positions(), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model, x = sequential(keras, (None, 2), layers, "mse"), normal(6, 3, 2)
    laplace = hvp_tf.keras.Laplace(model, x, normal(6), prior=1, noise=1)
    assert_close(laplace.predict(x).mean, np.array(model(x)))
    with pytest.raises(hvp_tf.HvpError, match="in one form"):
        laplace.predict(x[:, :2])
    with pytest.raises(hvp_tf.HvpError, match="one shape"):
        hvp_tf.keras.Laplace(model, iter([(x, normal(6)), (x[:, :2], normal(6))]))


def test_rows_that_interact_in_hidden_ways_are_refused(keras):
    tf, x, y = importlib.import_module("tensorflow"), normal(6, 2), normal(6, 1)
    for function in (
        lambda h: h / tf.cast(tf.shape(h)[0], h.dtype),
        lambda h: h + 1e-9 * tf.random.normal(tf.shape(h), dtype=h.dtype),
        lambda h: h - tf.reduce_mean(h, 0),
    ):
        layers = [
            keras.layers.Lambda(function, (2,)),
            keras.layers.Dense(1, kernel_initializer="zeros"),
        ]
        model = sequential(keras, (2,), layers, "mse")
        with pytest.raises(hvp_tf.HvpError, match="other rows|random op"):
            hvp_tf.keras.Laplace(model, iter([(x[:1], y[:1]), (x[1:], y[1:])]), prior=1, noise=1)
    model.set_weights([np.ones((2, 1)), np.ones(1)])
    alone = hvp_tf.keras.Laplace(model, zip(x[:, None], y[:, None]), prior=1, noise=1)
    with pytest.raises(hvp_tf.HvpError, match="other rows"):
        alone.predict(x)


def test_steps_of_the_models_own_and_labels_out_of_range_are_refused(keras):
    model, x, y, _ = regression(keras)
    model.set_weights([each / 100 for each in model.get_weights()])
    loss, signs = keras.losses.BinaryCrossentropy(from_logits=True), np.sign(y)
    for labels in (signs, (signs + 3) / 2):
        with pytest.raises(hvp_tf.HvpError, match="labels in"):
            hvp_tf.keras.Laplace(model, x, labels, loss=loss)
    hvp_tf.keras.Laplace(model, x, signs, loss=loss, sample_weight=1.0 * (signs > 0), prior=1)
    with pytest.raises(hvp_tf.HvpError, match="must be equal"):
        hvp_tf.keras.Laplace(model, x, x)
    model.predict_step = lambda data: model(data / 255)
    with pytest.raises(hvp_tf.HvpError, match="its own predict_step"):
        hvp_tf.keras.Laplace(model, x, y)


def bag_of_words(keras, embedding):
    tf, words = importlib.import_module("tensorflow"), keras.layers.TextVectorization()
    words.set_vocabulary(["a", "b"])
    total = keras.layers.Lambda(lambda h: tf.reduce_sum(h, 1), (2,))
    model = keras.Sequential(
        [keras.Input([1], dtype="string"), words, embedding, total, keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    return model


def test_padding_is_refused_only_where_it_counts(keras):
    x, y = np.array([["a b"]] * 99 + [["b b b b"]]), normal(100)
    with pytest.raises(hvp_tf.HvpError, match="Mask padding"):
        hvp_tf.keras.influence(bag_of_words(keras, keras.layers.Embedding(4, 2)), x, y)
    table = np.r_[np.zeros((2, 2)), normal(2, 2)]
    model = bag_of_words(keras, keras.layers.Embedding(4, 2, trainable=False))
    model.layers[1].set_weights([table])
    a = np.c_[np.array([[1, 1]] * 99 + [[0, 4]]) @ table[2:], np.ones(100)]
    expected = np.diag(a @ np.linalg.solve(a.T @ a + np.eye(3), a.T))
    assert_close(
        hvp_tf.keras.Laplace(model, x, y, prior=1, noise=1).predict(x).variance[:, 0], expected
    )


def test_one_row_of_integers_may_give_almost_zero(keras):
    keras.mixed_precision.set_global_policy("float32")
    layers = [keras.layers.Embedding(40, 64), keras.layers.Flatten(), keras.layers.Dense(1)]
    model, x = sequential(keras, (4,), layers, "mse"), np.arange(40).reshape(10, 4)
    for row in x[:3, None]:
        layers[-1].bias.assign_sub(model(row)[0])
        laplace = hvp_tf.keras.Laplace(model, x, normal(10), prior=1, noise=1)
        assert abs(laplace.predict(row).mean) < 1e-6


def test_inputs_in_a_dict_keep_their_open_sizes(keras):
    inputs = {"b": keras.Input([None, 1], name="b"), "a": keras.Input([1], name="a")}
    mean = keras.layers.GlobalAveragePooling1D()(inputs["b"])
    model = keras.Model(inputs, keras.layers.Dense(1)(mean + inputs["a"]))
    x = {"b": normal(6, 3, 1), "a": normal(6, 1)}
    laplace = hvp_tf.keras.Laplace(model, x, normal(6), loss="mse", prior=1, noise=1)
    x["b"] = x["b"][:, :2]
    assert_close(laplace.predict(x).mean, np.array(model(x)))
