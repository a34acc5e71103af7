"""Tries an operator, or a step, on one random model, against differences of float64 values."""

import random
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from scipy.linalg import block_diag
from scipy.special import softmax

import hvp_tf
from hvp_tf.autodiff.sequences import compiling
from hvp_tf.methods import diagonal_fisher
from tests import truth
from tests.random_models.layers import SHAPES, Builder, Layer, random_layers
from tests.sweep.differences import Differences
from tests.sweep.variants import fresh_session

SUBJECTS = [
    "flat_gradient",
    "Hessian",
    "GaussNewton",
    "Fisher",
    "FiniteDifference",
    "EmpiricalFisher",
    "Jacobian",
    "TrustRegion",
]
_SIZE, _BOUND, _DAMPING = 24, 0.01, 0.1


def _heads(logits, old, labels):
    """The loss, the KL, and each example's loss."""
    log_p, log_old = tf.nn.log_softmax(logits), tf.nn.log_softmax(old)
    losses = -tf.reduce_sum(labels * log_p, 1)
    kl = tf.reduce_mean(tf.reduce_sum(tf.exp(log_old) * (log_old - log_p), 1))
    return tf.reduce_mean(losses), kl, losses


class Model:
    def __init__(self, seed):
        choices = random.Random(seed)
        self.subject = SUBJECTS[seed % len(SUBJECTS)]
        self.layers = random_layers(choices, choices.randint(1, 4))
        self.layers.insert(choices.randint(0, 1), Layer("dense", 0, 2, []))
        self.layers += [Layer("linear", 1, 3, [])] * choices.randint(0, 1)
        self.dtype = choices.choice([np.float64] * 3 + [np.float32])
        self.rows, self.trips = choices.choice([1, 2, 5]), choices.choice([0, 1, 2, 2])
        self.knows_rows, self.is_resource, self.is_v2 = (choices.random() < 0.5 for _ in range(3))
        # Fisher's old policy: stopped, fed as it is, or fed from elsewhere.
        self.old = choices.choice(["stopped", "fed", "moved"][: 2 + (self.subject == "Fisher")])
        starts = [0.7 * truth.normal(*shape, seed=4 * seed + i) for i, shape in enumerate(SHAPES)]
        usual = [[w, 0 * w, np.eye(3) if w.ndim == 2 else np.ones(3)] for w in starts]
        self.starts = [np.float32(*choices.choices(options, [8, 1, 1])) for options in usual]
        self.data = np.float32(truth.normal(self.rows, 3, seed=seed))
        self.labels = np.eye(3)[[choices.randrange(3) for _ in range(self.rows)]]
        # A product in the graph, or a bound one; on the feed, or on slices that all equal it.
        self.use = choices.choice(["graph", "graph", "bound", "sliced"])
        self.keep_bytes = choices.choice([0, 2000, 2**20])

    def __str__(self):
        return str({k: v for k, v in vars(self).items() if k not in ("starts", "data", "labels")})


class _Reference:
    """The model's values, in a graph of its own."""

    def __init__(self, model, session):
        self._session, self._flats = session, [tf.placeholder(tf.float64, [_SIZE]) for _ in "ab"]
        params = [
            [tf.reshape(part, shape) for part, shape in zip(tf.split(flat, [9, 9, 3, 3]), SHAPES)]
            for flat in self._flats
        ]
        self._builder = Builder(params, tf.constant(model.trips))
        data = tf.constant(model.data, tf.float64)
        logits, self._old = self._builder.network(model.layers, [data, data])
        self._old = tf.identity(self._old)
        parts = [*_heads(logits, self._old, model.labels), logits]
        self._values = tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
        self.start = np.concatenate([np.float64(w).ravel() for w in model.starts])
        self.draws, self.old = [], None

    def __call__(self, point):
        """The loss, the KL, each example's loss, and the logits."""
        feed = dict(zip(self._flats, [point, self.start]))
        feed.update(zip(self._builder.draws, self.draws))
        return self._session.run(
            self._values, feed if self.old is None else {**feed, self._old: self.old}
        )


def attempt(seed):
    """Gives "right", "refused", or "kink" where there is nothing to compare. A fault raises."""
    model = Model(seed)
    # These loops are too short to be compiled otherwise.
    with fresh_session() as session, mock.patch.object(compiling, "_LEAST_STEPS", 1):
        reference = _Reference(model, session)
        with fresh_session(model.is_v2):
            tf.set_random_seed(seed)
            try:
                return _Trial(model, reference).run()
            except hvp_tf.UnsupportedOpError as error:
                print(f"Seed {seed}: {error}")
                return "refused"
            except AssertionError as error:
                raise AssertionError(f"Seed {seed}: {model}\n{error}") from None


class _Trial:
    def __init__(self, model, reference):
        self._model, self._reference, self._session = model, reference, tf.get_default_session()
        dtype, shape = model.dtype, [model.rows if model.knows_rows else None, 3]
        self._params = [
            truth.variable(w, dtype, use_resource=model.is_resource) for w in model.starts
        ]
        data, trips = tf.placeholder(dtype, shape), tf.placeholder(tf.int32, [])
        builder = Builder([self._params], trips)
        (self._logits,) = builder.network(model.layers, [data])
        is_stopped = model.old == "stopped"
        old = tf.stop_gradient(self._logits) if is_stopped else tf.placeholder(dtype, shape)
        self._loss, self._kl, self._losses = _heads(self._logits, old, dtype(model.labels))
        self._feed, self._draws = {data: model.data, trips: model.trips}, builder.draws
        truth.initialize()
        if not is_stopped:  # The old policy must belong to the same draws.
            self._fix_draws()
            offset = truth.normal(model.rows, 3) / 4 * (model.old == "moved")
            self._feed[old] = dtype(self._session.run(self._logits, self._feed) + offset)
            reference.old = self._feed[old]
        is_rough = model.subject == "FiniteDifference"
        self._tolerance = (3e-2 if is_rough else 2e-3) if dtype == np.float32 else 1e-5

    def _fix_draws(self):
        self._reference.draws = self._session.run(self._draws, self._feed)
        self._feed.update(zip(self._draws, self._reference.draws))

    def _feeds(self):
        if self._model.use != "sliced":
            return self._feed
        options = {"weights": [1, 2, 4], "keep_bytes": self._model.keep_bytes}
        return hvp_tf.Batches([self._feed] * 3, **options)

    def run(self):
        u, v = truth.normal(2, _SIZE, seed=5) / 2
        u = (u + v) / 2
        subject = self._model.subject
        if subject == "TrustRegion" or self._model.use != "graph":
            self._fix_draws()
        tensors = [] if subject == "TrustRegion" else self._result(v)
        # A product shares the draws of the run that it is part of.
        found, self._reference.draws = self._session.run([tensors, self._draws], self._feed)
        with np.errstate(all="ignore"):
            d = Differences(self._reference, self._reference.start, u, v, 1e-4, 2e-16)
        if not d.is_smooth.all():
            return "kink"
        if subject == "TrustRegion":
            return self._step()
        logits = slice(2 + self._model.rows, None)
        if subject == "Jacobian":
            self._assert_close(found.ravel(), d.along_v[logits], abs(d.along_v[logits]).max())
            return "right"
        if subject == "EmpiricalFisher":
            self._assert_by_example(u, d.along_u[2 : logits.start])
        expected = {
            "flat_gradient": d.along_u[0],
            "GaussNewton": d.along_u[logits] @ self._head(d.value) @ d.along_v[logits],
            "Fisher": d.bend[1],
            "EmpiricalFisher": np.mean((d.along_u * d.along_v)[2 : logits.start]),
        }.get(subject, d.bend[0])
        size = np.linalg.norm(found) + (abs(d.along_u[0]) + abs(d.along_v[0])) / 10
        self._assert_close(u @ found, expected, size + d.bend_doubt[0] / self._tolerance)
        return "right"

    def _result(self, v):
        subject = self._model.subject
        if subject == "flat_gradient":
            return hvp_tf.flat_gradient(self._loss, self._params)
        options = {"outputs": self._logits} if subject == "GaussNewton" else {}
        given = {"Fisher": self._kl, "EmpiricalFisher": self._losses, "Jacobian": self._logits}
        operator = getattr(hvp_tf, subject)(given.get(subject, self._loss), self._params, **options)
        if self._model.use == "graph" or subject == "Jacobian":
            return operator.matvec(v)
        bound = operator.bind(self._feeds())
        bound @ (2 * v)  # Later products use what the first has kept.
        return tf.constant(bound @ v)

    def _assert_by_example(self, u, expected):
        feed = {**self._feed, **dict(zip(self._draws, self._reference.draws))}
        functions = hvp_tf.per_example_gradients, diagonal_fisher
        rows, squares = self._session.run([f(self._losses, self._params) for f in functions], feed)
        self._assert_close(rows @ u, expected, np.linalg.norm(rows))
        self._assert_close(squares, np.mean(rows**2, 0), np.linalg.norm(rows) ** 2)

    def _head(self, values):
        """The Hessian of the loss, and of the KL, in the logits."""
        rows = self._model.rows
        p = softmax(values[2 + rows :].reshape(rows, 3), axis=1)
        return block_diag(*(np.diag(row) - np.outer(row, row) for row in p)) / rows

    def _step(self):
        reference, start = self._reference, self._reference.start
        options = {"max_constraint": _BOUND, "damping": _DAMPING, "cg_iterations": 50}
        optimizer = hvp_tf.TrustRegion(self._loss, self._kl, self._params, **options)
        report = optimizer.step(self._feeds())
        end, before = truth.values_of(self._params).astype(np.float64), reference(start)
        slopes = np.stack([truth.slope(reference, start, e, 1e-5) for e in np.eye(_SIZE)], 1)
        gradient, jacobian = slopes[0], slopes[2 + self._model.rows :]
        self._assert_close(report.loss_before, before[0], 1)
        if not report.accepted:
            assert (end == start).all()
            # A mask's jump can defeat every candidate, but the solve must not give up.
            assert report.backtracks or np.linalg.norm(gradient) < 1e-4, report
            return "right"
        matrix = jacobian.T @ self._head(before) @ jacobian + _DAMPING * np.eye(_SIZE)
        x = np.linalg.solve(matrix, gradient)
        held, measured = reference(end), self._session.run(self._kl, self._feed)
        if np.linalg.norm(gradient) > 1e-3:
            step = x * np.sqrt(2 * _BOUND / (x @ matrix @ x)) * 0.8**report.backtracks
            self._assert_close(start - end, step, 10 * np.linalg.norm(step))
        self._assert_close(
            [report.loss_after, report.constraint], [held[0], max(held[1], measured)], 0.1
        )
        assert report.loss_after < report.loss_before
        assert max(measured, report.constraint) <= _BOUND * (1 + self._tolerance)
        return "right"

    def _assert_close(self, found, expected, size):
        limit = self._tolerance * (size + 1e-3)
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit, equal_nan=False)
