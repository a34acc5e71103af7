"""Seeded random Keras models, judged by float64 differences of their own `evaluate`.

python -m tests.keras.random_models --first=0 --count=1000
"""

import argparse
import collections
import contextlib
import importlib
import sys
import traceback
import warnings

import numpy as np
import scipy.sparse
import tensorflow as tf

import hvp_tf
from tests.keras.support import loss_of

WIDTH, STEPS = 3, 3


class Dice:
    def __init__(self, seed):
        self.random, self.told = np.random.RandomState(seed), []

    def pick(self, name, *choices):
        choice = choices[self.random.randint(len(choices))]
        self.told.append(f"{name}={choice}")
        return choice


@contextlib.contextmanager
def in_float64(keras):
    policies = getattr(keras, "mixed_precision", None)
    keras.backend.set_floatx("float64")
    policies.set_global_policy("float64")
    try:
        yield
    finally:
        keras.backend.set_floatx("float32")
        policies.set_global_policy("float32")


def penalty_layer(keras, kind):
    class Penalty(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True

        def call(self, h):
            self.add_loss(0.1 * PENALTIES[kind](h))
            return h

    return Penalty()


PENALTIES = {
    "mean": lambda h: tf.reduce_mean((h - 1) ** 2),
    "sum": lambda h: tf.reduce_sum(h**4),
    "l2": tf.nn.l2_loss,
    "columns": lambda h: tf.reduce_sum(tf.reduce_mean(h**2, 0)),
    "over rows": lambda h: tf.reduce_sum(h**2) / tf.cast(tf.shape(h)[0], h.dtype),
    "sparsity": lambda h: tf.reduce_sum((tf.reduce_mean(h, 0) - 0.1) ** 2),
}


class Trial:
    def __init__(self, seed, keras):
        self.dice, self.keras = Dice(seed), keras
        self.rows = self.dice.pick("rows", 1, 2, 5, 6, 6, 7)
        self.matrix = self.dice.pick("matrix", *["hessian"] * 3, "gauss_newton", "empirical_fisher")
        # The other two have a truth only for some models.
        self.is_free, self.is_fisher = self.matrix == "hessian", self.matrix == "empirical_fisher"
        self.lengths, self.heads = None, []
        inputs, hidden = self._body()
        count = 1 if self.is_fisher else self.dice.pick("outputs", 1, 1, 2)
        outputs, losses, ys = zip(*(self._head(hidden, index) for index in range(count)))
        self.model = keras.Model(inputs, outputs[0] if count == 1 else list(outputs))
        weights = None if count == 1 else [1.0, 0.3]
        self.model.compile("sgd", losses[0] if count == 1 else list(losses), loss_weights=weights)
        if getattr(outputs[0], "_keras_mask", None) is None:  # Some wrappers drop it.
            self.lengths = None
        self.y = ys[0] if count == 1 else ys
        self.weights = None
        if self.dice.pick("weighted", False, True) and not self.is_unweighted:
            self.weights = self.dice.random.choice([0.5, 1, 2.5], self.rows)
            if len(hidden.shape) == 3:
                self.weights = np.outer(self.weights, [1, 0.5, 2])
            self.weights = self.weights if count == 1 else (self.weights,) * count
        self.params = hvp_tf.FlatParams(self.model.trainable_variables)
        self.start = 0.6 * self.dice.random.standard_normal(self.params.size)
        self.params.set(self.start)

    def _body(self):
        keras, dice, random = self.keras, self.dice, self.dice.random
        layers = keras.layers
        self.kind = dice.pick("input", "table", "table", "sparse", "tokens", "series", "image")
        if self.kind in ("tokens", "series"):
            is_masked = dice.pick("masked", False, True, True)
            lengths = random.randint(1, STEPS + 1, self.rows)
            live = np.arange(STEPS) < lengths[:, None]
            if self.kind == "tokens":
                self.x, inputs = (
                    live * random.randint(1, 4, live.shape),
                    keras.Input((STEPS,), dtype="int64"),
                )
                h = layers.Embedding(4, 2, mask_zero=is_masked)(inputs)
            else:
                self.x = live[..., None] * random.standard_normal((*live.shape, 2))
                h = inputs = keras.Input((STEPS, 2))
                h = layers.Masking()(h) if is_masked else h
            keeps = dice.pick("sequence", False, True)
            self.lengths = lengths if is_masked and keeps else None
            mixer = dice.pick("mixer", "dense", "dense", "wrapped", "wrapped", "rnn", "both ways")
            if mixer in ("rnn", "both ways"):
                layer = getattr(layers, dice.pick("cell", "SimpleRNN", "SimpleRNN", "GRU"))
                layer = layer(2, return_sequences=keeps, unroll=mixer == "both ways")
                h = (layer if mixer == "rnn" else layers.Bidirectional(layer))(h)
            else:
                layer = layers.Dense(2, "tanh")
                h = (layers.TimeDistributed(layer) if mixer == "wrapped" else layer)(h)
                h = h if keeps else layers.Flatten()(h)
        elif self.kind == "image":
            self.x, inputs = random.standard_normal((self.rows, 3, 3, 1)), keras.Input((3, 3, 1))
            h = layers.Flatten()(layers.Conv2D(1, 2, activation="tanh")(inputs))
        else:
            self.x = random.standard_normal((self.rows, WIDTH)) * (
                random.rand(self.rows, WIDTH) < 0.7
            )
            inputs = keras.Input((WIDTH,), sparse=self.kind == "sparse")
            h = layers.Dense(2, "tanh")(inputs)
        penalties = ("kernel", "activity", *PENALTIES) if self.is_free else ("kernel", "mean")
        self.penalty = dice.pick("penalty", *[None] * 3, *penalties)
        if self.is_fisher and self.lengths is not None:
            self.penalty = None
        if self.penalty in PENALTIES:
            h = penalty_layer(keras, self.penalty)(h)
        elif self.penalty:
            options = {f"{self.penalty}_regularizer": keras.regularizers.L2(0.1)}
            h = layers.Dense(2, "softplus", **options)(h)
        extra = dice.pick("extra", None, None, "Dropout", "BatchNormalization", "submodel")
        if extra == "submodel" and self.lengths is None:
            h = keras.Sequential([layers.Dense(2, "sigmoid")])(h)
        elif extra in ("Dropout", "BatchNormalization"):
            h = (layers.Dropout(0.5) if extra == "Dropout" else layers.BatchNormalization())(h)
        return inputs, h

    def _head(self, h, index):
        keras, dice, random = self.keras, self.dice, self.dice.random
        reductions = ["sum_over_batch_size"] * 2 + ["sum"] * (not (self.is_fisher and self.penalty))
        if keras.__name__ == "keras" and not self.is_fisher:
            reductions.append("mean_with_sample_weight")
        self.reduction = reduction = dice.pick("reduction", *reductions)
        names = ["MeanSquaredError", "LogCosh", "SparseCategoricalCrossentropy"]
        names += ["CategoricalCrossentropy", "BinaryCrossentropy", "KLDivergence", "Poisson"]
        name = dice.pick(
            "loss",
            *names,
            *["root", "static" if keras.__name__ == "keras" else "LogCosh"] * self.is_free,
        )
        shape, options, activation = (self.rows, *h.shape[1:-1]), {}, None
        y = random.dirichlet([1, 1], shape)
        if "entropy" in name and dice.pick("logits", False, True):
            options = {"from_logits": True}
        elif "entropy" in name or name == "KLDivergence":
            activation = "sigmoid" if "Binary" in name else "softmax"
        elif name == "Poisson":
            activation = "softplus" if self.matrix != "gauss_newton" else None
            name = name if activation else "MeanSquaredError"
        y = random.randint(2, size=shape) if "Sparse" in name else y
        self.is_unweighted = getattr(self, "is_unweighted", False) or name == "root"
        if name == "root":
            loss = lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2))  # noqa: E731
        elif name == "static":
            loss = lambda y, p: tf.reshape(tf.reduce_sum((y - p) ** 2, -1), y.shape[:-1])  # noqa: E731
        else:
            loss = getattr(keras.losses, name)(reduction=reduction, **options)
        self.mixes = getattr(self, "mixes", self.penalty == "sparsity") or name == "root"
        self.heads.append(keras.layers.Dense(2, activation, name=f"head_{index}"))
        return self.heads[-1](h), loss, y

    def part(self, rows):
        x = scipy.sparse.csr_matrix(self.x[rows]) if self.kind == "sparse" else self.x[rows]
        rest = (self.y,) if self.weights is None else (self.y, self.weights)
        return (x, *tf.nest.map_structure(lambda a: a[rows], rest))

    def evaluate(self, move, rows=slice(None)):
        self.params.set(self.start + move)
        x, y, *weights = self.part(rows)
        options = {"sample_weight": weights[0]} if weights else {}
        logs = self.model.evaluate(x, y, self.rows, verbose=0, return_dict=True, **options)
        self.params.set(self.start)
        return logs["loss"]

    def bind(self):
        dice, size = self.dice, self.dice.pick("batch_size", None, 1, 2, 3, 4)
        forms = ["arrays"] * 2 + ["frame"] * (self.kind == "table")
        forms += ["generator", "loader", *["dataset", "stream"] * (self.kind != "sparse")]
        form, whole = dice.pick("form", *forms), self.part(slice(None))
        options = {"matrix": self.matrix}
        if form in ("arrays", "frame"):
            x = (
                importlib.import_module("pandas").DataFrame(whole[0])
                if form == "frame"
                else whole[0]
            )
            options.update(sample_weight=self.weights, batch_size=size)
            return hvp_tf.keras.bind(self.model, x, self.y, **options)
        size = size or self.rows
        parts = [self.part(slice(start, start + size)) for start in range(0, self.rows, size)]

        class Loader(getattr(self.keras.utils, "PyDataset", self.keras.utils.Sequence)):
            __len__, __getitem__ = parts.__len__, parts.__getitem__

        if form in ("generator", "loader"):
            data = iter(parts) if form == "generator" else Loader()
        else:
            data = tf.data.Dataset.from_tensor_slices(whole).batch(size)
            data = hvp_tf.Batches(data, keep_bytes=0) if form == "stream" else data
        return hvp_tf.keras.bind(self.model, data, **options)

    def direction(self):
        """The last layers are linear, so there the Gauss-Newton matrix is the Hessian."""
        v = self.dice.random.standard_normal(self.params.size)
        if self.matrix == "gauss_newton":
            last = {id(each) for head in self.heads for each in hvp_tf.FlatParams(head.weights)}
            v *= np.concatenate(
                [np.full(w.shape.num_elements(), id(w) in last) for w in self.params]
            )
        return v / np.linalg.norm(v)

    def truth(self, v, step=1e-2):
        """vᵀ·A·v."""
        if self.is_fisher:
            spans = [slice(row, row + 1) for row in range(self.rows)]
            slopes = [
                (self.evaluate(1e-4 * v, s) - self.evaluate(-1e-4 * v, s)) / 2e-4 for s in spans
            ]
            is_shared = self.lengths is not None and self.reduction != "sum"
            return np.mean(
                (slopes * (self.lengths / self.lengths.mean() if is_shared else np.ones(1))) ** 2
            )
        values = [self.evaluate(k * step * v) for k in (-2, -1, 0, 1, 2)]
        return np.dot([-1, 16, -30, 16, -1], values) / (12 * step**2)


def verdict(seed):
    """ "right"; "refused" for a loss that cannot be cut; or "invalid" if `evaluate` fails too."""
    keras = importlib.import_module("tf_keras" if seed % 4 == 3 else "keras")
    with in_float64(keras), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = Trial(seed, keras)
        try:
            value = trial.evaluate(0)
        except (ValueError, TypeError, tf.errors.OpError):
            return "invalid"
        told = lambda: f"Seed {seed}, {keras.__name__}: {', '.join(trial.dice.told)}"  # noqa: E731
        try:
            bound, v = trial.bind(), trial.direction()
            drafted = v @ (bound @ v)
            bound.tune()
            found = v @ (bound @ v)
        except Exception as error:
            if trial.mixes and "may change the loss" in str(error):
                return "refused"
            raise AssertionError(told()) from error
        expected = trial.truth(v)
        assert max(abs(found - expected), abs(drafted - expected)) <= 1e-5 * abs(
            expected
        ) + 1e-8 * abs(value), f"{found} for {expected}. {told()}"
        assert trial.is_fisher or np.isclose(loss_of(bound), value, 1e-7), told()
    return "right"


if __name__ == "__main__":
    parser, counts = argparse.ArgumentParser(), collections.Counter()
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    given = parser.parse_args()
    tf.get_logger().setLevel("ERROR")
    for number in range(given.first, given.first + given.count):
        try:
            counts[verdict(number)] += 1
        except Exception:
            counts["faulty"] += 1
            traceback.print_exc(limit=-3)
    print(dict(counts))
    sys.exit(bool(counts["faulty"]))
