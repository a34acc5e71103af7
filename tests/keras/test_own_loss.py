"""The matrix is that of the loss which `evaluate` reports, or there is none."""

import concurrent.futures
import importlib

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import hvp_tf
from hvp_tf import spectrum
from tests.keras.support import column, line, loss_of, matrix_of
from tests.truth import assert_close, normal

X, ZEROS = column(1, 3), column(0, 0)


def preprocessing(keras):
    class Task(keras.Model):
        """It preprocesses where KerasHub's tasks do."""

        def preprocess_samples(self, x, y=None, sample_weight=None):
            return keras.utils.pack_x_y_sample_weight(x / 10, y, sample_weight)

        def evaluate(self, x, y=None, sample_weight=None, batch_size=None, **options):
            x = x if y is None else tf.data.Dataset.from_tensors((x, y))
            return super().evaluate(x.map(self.preprocess_samples), **options)

    return line(keras, kind=Task), (X, ZEROS), {}, 0.1


def stateful(keras):
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones", "use_bias": False}
    layer = keras.layers.SimpleRNN(1, None, stateful=True, **ones)
    model = keras.Sequential([keras.Input((1, 1), batch_size=2), layer])
    model.compile("sgd", "mse")
    data = column(2, 2, 1, 1)[..., None], column(0, 0, 0, 0)
    return model, data, {"batch_size": 2}, [[5, 2], [2, 4]]


def series(keras):
    class Squares(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return tf.reduce_mean((y_true * y_pred) ** 2, -1)

    return line(keras, Squares()), (X, importlib.import_module("pandas").Series([1.0, 2])), {}, 37


def unreduced(keras):
    return line(keras, keras.losses.MeanSquaredError(reduction="none")), (X, ZEROS), {}, 10


MENDS = {
    preprocessing: ("keras.data.passed_on", lambda model, arguments: arguments),
    stateful: ("eager.stage.Stage.carried", lambda self, feeds: [{} for _ in feeds]),
    series: ("keras.data._adapted", lambda model, arrays: (arrays[0], np.float32(arrays[1]))),
    unreduced: ("keras.losses._reported", tf.reduce_sum),
}


@pytest.mark.parametrize("case", MENDS)
def test_it_is_right_and_refused_without_its_mend(keras, case, monkeypatch):
    model, data, options, expected = case(keras)
    assert_close(matrix_of(model, *data, **options), expected)
    if case is series and keras.__name__ == "tf_keras":
        return  # Its losses make the column by themselves.
    name, broken = MENDS[case]
    monkeypatch.setattr(f"hvp_tf.{name}", broken)
    with pytest.raises(hvp_tf.HvpError, match=r"evaluate gives a loss of [\d.]+, but .* give \d"):
        hvp_tf.keras.bind(model, *data, **options)


def test_a_stateful_layer_starts_from_its_state_and_keeps_it(keras):
    model, (x, y), _, _ = stateful(keras)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    assert_close(loss_of(hvp_tf.keras.bind(model, dataset)), 6.5)
    (state,) = model.layers[0].states
    assert not np.any(state)
    state.assign(column(1, 1))
    assert_close(loss_of(hvp_tf.keras.bind(model, x, y)), (9 + 16) / 2)
    with pytest.raises(hvp_tf.HvpError, match="multiple of 2 rows"):
        hvp_tf.keras.bind(model, x[:3], y[:3])
    alone = keras.Sequential(
        [
            keras.Input((2, 1), batch_size=1),
            type(model.layers[0]).from_config(model.layers[0].get_config()),
        ]
    )
    alone.compile("sgd", "mse")
    assert_close(loss_of(hvp_tf.keras.bind(alone, x.reshape(2, 2, 1), ZEROS)), (16 + 36) / 2)


def test_a_step_of_the_models_own_is_refused_and_the_way_out_works(keras):
    class Own(keras.Model):
        def test_step(self, data):
            predicted = self(data[0])
            return {"loss": tf.reduce_mean((predicted - data[1]) ** 2 + 9 * predicted**2)}

        def train_step(self, data):
            pytest.fail("The callback refuses before any training.")

    model, one = line(keras, kind=Own), column(1)
    with pytest.raises(hvp_tf.HvpError, match="loss of 9, but .* give 0. .*loss="):
        hvp_tf.keras.bind(model, one, one)
    with pytest.raises(hvp_tf.HvpError, match="loss of 9"):
        model.fit(one, one, callbacks=[hvp_tf.keras.CurvatureCallback(one, one)], verbose=0)
    assert_close(matrix_of(model, one, one, loss="mse"), 2)


def test_a_term_of_the_models_own_that_is_zero_for_now_is_refused(keras):
    calls = tf.Variable(0)

    class Anchored(keras.Model):
        def test_step(self, data):
            calls.assign_add(1)
            pull = tf.reduce_sum((self.trainable_variables[0] - 1) ** 2)
            return {"loss": tf.reduce_mean((self(data[0]) - data[1]) ** 2) + 9 * pull}

    model = line(keras, kind=Anchored)
    with pytest.raises(hvp_tf.HvpError, match="weights moved a little"):
        hvp_tf.keras.bind(model, X, ZEROS)
    assert (model.get_weights()[0].item(), calls.numpy()) == (1, 0)


def test_the_comparison_leaves_no_trace(keras):
    class Noisy(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    model = line(keras, before=[keras.layers.BatchNormalization(), Noisy(0.5)])
    model.compile("sgd", "mse", metrics=["mae"])
    x = normal(16, 1)
    model.evaluate(x, x, verbose=0)
    function, variables = (
        model.test_function,
        [*model.variables, *(v for m in model.metrics for v in m.variables)],
    )
    before, draws = [np.array(v) for v in variables], []
    for binds in (False, True):
        tf.random.set_seed(1)
        if binds:
            hvp_tf.keras.bind(model, x, 2 * x, training=True)
        draws.append(float(tf.random.normal([])))
    assert draws[0] == draws[1]
    assert model.test_function is function
    assert all(np.array_equal(*pair) for pair in zip(before, variables))


def test_each_kind_of_data(keras):
    model, x, y = line(keras), column(1, 2, 3, 4), column(0, 1, 0, 1)
    base = getattr(keras.utils, "PyDataset", keras.utils.Sequence)

    class Loader(base):
        num_batches = 2

        def __getitem__(self, index):
            return [x[2 * index : 2 * index + 2], y[2 * index : 2 * index + 2]]

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(3)
    for data in [
        (((x[i : i + 3], y[i : i + 3]) for i in (0, 3)),),
        (Loader(),),
        (hvp_tf.Batches(dataset, keep_bytes=0),),
        (importlib.import_module("pandas").DataFrame(x), y.tolist()),
    ]:
        assert_close(matrix_of(model, *data), 15)
    for data in [(x, y), (dataset,)]:
        assert_close(matrix_of(model, *data, class_weight={0: 1, 1: 3}), (10 + 3 * 20) / 2)
    assert_close(matrix_of(model, hvp_tf.Batches(dataset, weights=[0, 1])), 32)


def test_sparse_and_ragged_inputs(keras):
    x, y = np.float32([[1, 0], [0, 2], [0, 0], [3, 1]]), np.zeros((4, 1))
    model = keras.Sequential(
        [keras.Input((2,), sparse=True), keras.layers.Dense(1, use_bias=False)]
    )
    model.compile("sgd", "mse")
    assert_close(matrix_of(model, scipy.sparse.csr_matrix(x), y, batch_size=3), x.T @ x / 2)
    assert_close(matrix_of(model, tf.sparse.from_dense(x), y), x.T @ x / 2)

    class Summing(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, use_bias=False)

        def call(self, x):
            return self.dense(tf.reduce_sum(x, 1)[:, None])

    model, ragged = Summing(), tf.ragged.constant([[1.0, 2], [], [4]])
    model(ragged)
    assert_close(matrix_of(model, ragged, y[:3], loss="mse", batch_size=2), 2 * 25 / 3)


def test_losses_that_need_the_number_of_rows(keras):
    x, y = column(1, 2, 3, 4, 5, 6), np.zeros((6, 1))
    model = line(keras, lambda y, p: tf.reduce_sum((y - p) ** 2) / len(range(y.shape[0])))
    for size in (None, 4):
        assert_close(matrix_of(model, x, y, batch_size=size), 91 / 3)
    model = line(keras, lambda y, p: tf.reshape(y - p, [y.shape[0]]) ** 2)
    assert_close(matrix_of(model, x, y, matrix="empirical_fisher"), np.mean(4 * x**4))


def test_a_strategy(keras):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model = line(keras)
        assert_close(matrix_of(model, X, ZEROS), 10)
    assert_close(matrix_of(model, X, ZEROS, batch_size=1), 10)
    assert_close(model.evaluate(X, ZEROS, verbose=0), 5)


def test_tables_of_two_kinds(keras):
    layers, inputs = keras.layers, [keras.Input((1,), dtype=kind) for kind in ("string", "int64")]
    words = layers.StringLookup(vocabulary=["a"], output_mode="one_hot")(inputs[0])
    numbers = layers.IntegerLookup(vocabulary=[7], output_mode="one_hot")(inputs[1])
    model = keras.Model(
        inputs, layers.Dense(1, use_bias=False)(layers.Concatenate()([words, numbers]))
    )
    x, hot = (
        [np.array([["a"], ["b"]]), np.array([[7], [7]])],
        np.array([[0, 1, 0, 1], [1, 0, 0, 1]]),
    )
    assert_close(matrix_of(model, x, ZEROS, loss="mse"), hot.T @ hot)


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
@pytest.mark.slow
def test_recurrent_layers_where_keras_sees_a_gpu(keras, monkeypatch):
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.GRU(1)])
    x = normal(2, 2, 1)
    expected = matrix_of(model, x, X, loss="mse")
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    traced = tf.function(model).get_concrete_function(x).graph
    assert any("Cudnn" in op.type for op in traced.get_operations())
    assert_close(matrix_of(model, x, X, loss="mse"), expected)
    assert model.layers[0].use_cudnn == "auto"


@pytest.mark.slow
def test_threads_that_bind_one_model(keras):
    model = line(keras, activity_regularizer=keras.regularizers.L2(2.0))
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda k: matrix_of(model, column(k), column(0)), range(1, 13)))
    assert_close(found, 6 * np.arange(1, 13) ** 2)


def test_the_empirical_fisher_has_each_rows_own_part(keras):
    class Pull(keras.layers.Layer):
        def call(self, p):
            self.add_loss(tf.reduce_mean((p - 2) ** 2))
            return p

    options = {"matrix": "empirical_fisher"}
    assert_close(
        matrix_of(keras.Sequential([keras.Input((1,)), line(keras), Pull()]), X, **options), 20
    )
    summed = line(keras, keras.losses.MeanSquaredError(reduction="sum"))
    assert_close(matrix_of(summed, X, ZEROS, **options), 164)
    picky = line(keras, lambda y, p: tf.reduce_mean(tf.boolean_mask(p, y > 0) ** 2))
    assert_close(matrix_of(picky, column(1, 3, 5), column(0, 1, 1), **options), (27**2 + 75**2) / 3)
    with pytest.raises(hvp_tf.HvpError, match="Sqrt.*one loss for each row"):
        matrix_of(line(keras, lambda y, p: tf.sqrt(tf.reduce_mean(p**2))), X, ZEROS, **options)
    if keras.__name__ == "keras":
        model = line(keras, keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"))
        for size in (1, 2):
            weights = {"sample_weight": np.array([1.5, 0.5]), "batch_size": size}
            assert_close(matrix_of(model, X, ZEROS, **weights, **options), 45)


def test_a_saturated_softmax_is_read_at_its_logits(keras):
    stack = [keras.layers.Dense(2, use_bias=False), keras.layers.Lambda(tf.nn.softmax)]
    model = keras.Sequential([keras.Input((1,)), *stack])
    model.set_weights([np.float32([[20, -20]])])
    model.compile("sgd", "sparse_categorical_crossentropy")
    found = matrix_of(model, column(1), np.ones(1), matrix="empirical_fisher")
    assert_close(found, [[1, -1], [-1, 1]])


@pytest.mark.parametrize(
    "spelling", ["wrapped", "reshaped", "quotient", "exp", "shifted", "padded"]
)
def test_gauss_newton_however_the_softmax_is_spelled(keras, spelling):
    layers = keras.layers
    dense = layers.Dense(2, "softmax" if spelling in ("wrapped", "reshaped") else None, False)
    written = {
        "quotient": lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), -1, True),
        "padded": lambda z: 1.0 * tf.nn.softmax(z) + 1e-9,
        "exp": lambda z: tf.exp(tf.nn.log_softmax(z)),
        "shifted": lambda z: tf.exp(z - tf.reduce_logsumexp(z, -1, True)),
    }
    stack = {
        "wrapped": [layers.TimeDistributed(dense)],
        "reshaped": [layers.Flatten(), dense, layers.Reshape((1, 2))],
    }.get(spelling) or [dense, layers.Lambda(written[spelling])]
    model = keras.Sequential([keras.Input((1, 1)), *stack])
    model.set_weights([np.log(np.float32([[0.9, 0.1]]))])
    for loss in ("sparse_categorical_crossentropy", lambda y, p: -tf.math.log(p[..., 1])):
        found = matrix_of(
            model, np.ones((1, 1, 1)), np.ones((1, 1)), loss=loss, matrix="gauss_newton"
        )
        assert_close(found, [[0.09, -0.09], [-0.09, 0.09]], 1e-5)


def test_the_callback_tests_its_data_first_and_follows_the_model(keras):
    model = keras.Sequential([keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x, y = normal(40, 1), np.arange(40) % 2
    with pytest.raises(hvp_tf.HvpError, match="2 is not in|label"):
        model.fit(x, y, callbacks=[hvp_tf.keras.CurvatureCallback(x, np.r_[y[1:], 2])], verbose=0)
    assert not model.optimizer.iterations.numpy()

    model, scale = line(keras, lambda y, p: scale * (y - p) ** 2), 1.0

    class Doubling(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            nonlocal scale
            scale *= 2

    callbacks = [Doubling(), hvp_tf.keras.CurvatureCallback(iter([(X, X)]))]
    history = model.fit(X, X, epochs=2, callbacks=callbacks, verbose=0).history
    assert_close(history["sharpness"], [20, 40])


def test_check_takes_what_bind_returns(keras):
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(2, "tanh"), line(keras, shape=(2,))]
    )
    bound = hvp_tf.keras.bind(model, X, X, loss="mse", batch_size=1)
    before = spectrum.dense(bound)
    model.set_weights([3 * each for each in model.get_weights()])
    assert hvp_tf.check(bound).ok
    assert np.array_equal(spectrum.dense(bound), before)
