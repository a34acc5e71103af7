"""However the rows are cut, the matrix is that of them all."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import hvp_tf
from hvp_tf import spectrum
from hvp_tf.eager import data
from hvp_tf.runtime import cutting
from tests.keras.support import batch_count, column, line, matrix_of
from tests.truth import assert_close, normal

X, Y = column(1, 2, 3, 4), column(0, 0, 0, 0)


def test_sums_count_each_row_and_a_prior_once(keras):
    loss, prior = keras.losses.MeanSquaredError(reduction="sum"), keras.regularizers.L2(0.5)
    model = line(keras, loss, kernel_regularizer=prior, activity_regularizer=prior)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(3)
    assert_close(matrix_of(line(keras, loss), X, Y, batch_size=2), 60)
    assert_close(matrix_of(model, dataset), 60 + 1 + 7.5)
    with pytest.raises(hvp_tf.HvpError, match="once for each batch"):
        hvp_tf.keras.bind(model, hvp_tf.Batches(dataset, reduction="sum"))


def test_masked_means(keras):
    model = line(keras, before=[keras.layers.Masking()], shape=(None, 1))
    x = np.float32([[1, 1, 1], [3, 0, 0], [0, 0, 0]])[..., None]
    assert_close(matrix_of(model, x[:2], 0 * x[:2], batch_size=1), 6)
    assert_close(matrix_of(model, iter([(x[:1], 0 * x[:1]), (x[1:2, :1], x[2:, :1])])), 6)
    if keras.__name__ == "keras":  # tf-keras divides by zero.
        assert_close(matrix_of(model, x, 0 * x, batch_size=1), 6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: tf.sqrt(tf.reduce_mean(p**4)),
        lambda y, p: tf.reduce_mean(tf.nn.top_k(p[:, 0] ** 2, tf.minimum(20, tf.size(p)))[0]),
        lambda y, p: tf.reduce_mean(tf.matmul(p, p, transpose_b=True), -1),
    ],
)
def test_a_loss_that_cannot_be_cut_is_cut_only_with_weights(keras, loss, monkeypatch):
    model = line(keras, loss)

    def truth(x):
        return 2 * float(tf.reduce_mean(loss(None, tf.constant(x))))  # Each is c·w².

    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
    for arguments, size in [((X, Y), 2), ((dataset,), None)]:
        with pytest.raises(hvp_tf.HvpError, match="may change the loss.*batch_size=4"):
            hvp_tf.keras.bind(model, *arguments, batch_size=size)
    found = matrix_of(model, hvp_tf.Batches(dataset, weights=[2, 2]))
    assert_close(found, (truth(X[:2]) + truth(X[2:])) / 2)
    monkeypatch.setattr(cutting, "most_rows", lambda *_: 1)
    assert_close(matrix_of(model, X, Y), truth(X))


def test_weights_and_counts_that_the_loss_takes_from_its_batch(keras):
    def balanced(y, p):
        hot = tf.one_hot(tf.cast(y[:, 0], tf.int32), 2)
        positives = tf.cast(tf.maximum(tf.math.count_nonzero(y), 1), tf.float32)
        return (
            tf.reduce_sum(hot * p**2 / (1 + tf.reduce_sum(hot, 0)))
            + tf.reduce_sum(y * p**2) / positives
        )

    x, y = np.ones((40, 1)), np.c_[np.arange(40) >= 36].astype(float)
    assert_close(matrix_of(line(keras, balanced), x, y, batch_size=18), 2 * (36 / 37 + 4 / 5 + 1))


@pytest.mark.slow
def test_large_data_are_cut_unasked_except_under_batch_statistics(keras, monkeypatch):
    layers, x = keras.layers, normal(40, 2)
    stack = [layers.Dense(2, "tanh"), layers.BatchNormalization(), layers.Dense(1)]
    model, noisy = (
        keras.Sequential([keras.Input((2,)), *stack]),
        line(keras, before=[layers.Dropout(0.5)]),
    )
    model.compile("sgd", "mse")
    wholes = [hvp_tf.keras.bind(model, x, x[:, :1], training=mode) for mode in (False, True)]
    monkeypatch.setattr(cutting, "_WHOLE_BYTES", 1000)
    monkeypatch.setattr(cutting, "_BATCH_BYTES", 1)
    for whole, mode, count in zip(wholes, (False, True), (5, 1)):
        bound, v = hvp_tf.keras.bind(model, x, x[:, :1], training=mode), normal(whole.shape[0])
        assert (batch_count(whole), batch_count(bound)) == (1, count)
        assert_close(bound @ v, whole @ v, 1e-5)
    halves = [
        hvp_tf.keras.bind(model, part, part[:, :1], training=True) @ v for part in np.split(x, 2)
    ]
    asked = hvp_tf.keras.bind(model, x, x[:, :1], training=True, batch_size=20)
    assert_close(asked @ v, np.mean(halves, 0), 1e-5)
    # Each batch has one row that counts. One mask for them all would give 0 or 1.
    x = np.c_[np.arange(400) % 8 == 0].astype(float)
    bound = hvp_tf.keras.bind(noisy, x, 0 * x, training=True)
    assert batch_count(bound) == 50
    assert 0.25 < spectrum.dense(bound).item() < 0.75


def test_sixteen_bit_sums_stay_accurate(keras):
    def network(policy):
        layers = [keras.layers.Dense(8, "tanh", dtype=policy), keras.layers.Dense(1, dtype=policy)]
        return keras.Sequential([keras.Input((4,)), *layers])

    half, full, x = network("mixed_bfloat16"), network("float32"), normal(2048, 4)
    full.set_weights(half.get_weights())
    v = normal(49, seed=1)
    found, expected = (hvp_tf.keras.bind(m, x, 1 + x[:, :1], loss="mse") @ v for m in (half, full))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_loader_is_held_once(keras):
    class Loader(getattr(keras.utils, "PyDataset", keras.utils.Sequence)):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return np.ones((256, 1024), np.float32), np.zeros((256, 1), np.float32)

    model = line(keras, shape=(1024,))
    tracemalloc.start()
    try:
        bound = hvp_tf.keras.bind(model, Loader())
        assert_close(bound @ np.ones(1024), np.full(1024, 2048))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**26 < peak < 1.5 * 2**26


def test_data_with_no_end(keras, monkeypatch):
    model, endless = line(keras), tf.data.Dataset.from_tensors((X, Y)).repeat()
    filtered = endless.filter(lambda x, y: True)
    monkeypatch.setattr(data, "_MOST_BATCHES", 5)
    for source, message in [(filtered.prefetch(1), "has no end"), (iter(endless), "seem to have")]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            hvp_tf.keras.bind(model, source)
    assert_close(matrix_of(model, filtered.take(2)), 15)
