"""Tries an operator, or a step, on one random model.

The judges are differences of float64 values, and the same call with every shortcut switched off.
"""

import numpy as np
import tensorflow.compat.v1 as tf
from scipy.linalg import block_diag
from scipy.special import softmax

import hvp_tf
from hvp_tf.methods import diagonal_fisher
from tests import truth
from tests.random_models import shortcuts
from tests.random_models.draws import Draws
from tests.random_models.model import SIZE, Built, Reference
from tests.sweep.differences import Differences
from tests.sweep.variants import fresh_session

_BOUND, _DAMPING = 0.01, 0.1


def attempt(model):
    """The outcome, and the shortcuts that were taken. A fault raises.

    The outcome is "right", "refused", or "kink" where only the plain route could judge.
    """
    draws, taken = Draws(), set()
    with fresh_session() as session:
        reference = Reference(model, draws, session)
        with fresh_session(model.is_v2):
            tf.set_random_seed(model.seed)
            np.random.seed(model.seed)
            try:
                return _Trial(model, reference, draws).run(taken), taken
            except hvp_tf.UnsupportedOpError as error:
                print(f"Seed {model.seed}: {error}")
                return "refused", taken


class _Trial:
    def __init__(self, model, reference, draws):
        self._model, self._reference, self._draws = model, reference, draws
        self._session, dtype = tf.get_default_session(), model.dtype
        self._params = [
            truth.variable(w, dtype, use_resource=model.is_resource) for w in model.starts
        ]
        self._built = built = Built(model, [self._params], draws)
        truth.initialize()
        if model.old != "stopped":  # The old policy must belong to the same draws.
            draws.repeats = True
            for feed in built.feeds:
                logits = self._session.run(built.logits, feed)
                offset = truth.normal(*logits.shape) / 4 * (model.old == "moved")
                feed[built.fed_old] = dtype(logits + offset)
                reference.olds.append(feed[built.fed_old])
        self._feeds = built.feeds[0]
        if model.use == "several":
            options = {"weights": model.weights, "keep_bytes": model.keep_bytes}
            reduction = "sum" if model.weighting == "sum" else "mean"
            self._feeds = hvp_tf.Batches(built.feeds, reduction=reduction, **options)
        is_rough = model.subject == "FiniteDifference"
        self._tolerance = (3e-2 if is_rough else 2e-3) if dtype == np.float32 else 1e-5
        self._row_shares = np.repeat(model.shares / model.rows, model.rows)
        count = sum(model.rows)
        self._losses, self._logits = slice(2, 2 + count), slice(2 + count, None)

    def run(self, taken):
        u, v = truth.normal(2, SIZE, seed=5) / 2
        u = (u + v) / 2
        subject = self._model.subject
        with shortcuts.noted(taken):
            found, report = self._step() if subject == "TrustRegion" else (self._result(v), None)
        assert not self._draws.changed, "A draw changed within one run, bind or step."
        self._draws.repeats = True
        with np.errstate(all="ignore"):
            d = Differences(self._reference, self._reference.start, u, v, 1e-4, 2e-16)
        is_wanted = self._model.meets_plain_route or not d.is_smooth.all()
        if is_wanted and taken - {"pinned"} and np.isfinite(d.value).all():
            with shortcuts.plain_route():
                plain = self._step()[0] if report else self._result(v)
            self._assert_close(found, plain, np.linalg.norm(plain) / (1 if report else 10))
        if not d.is_smooth.all():
            return "kink"
        if report:
            self._assert_step(found, report)
        elif subject == "Jacobian":
            expected = d.along_v[self._logits]
            self._assert_close(found.ravel(), expected, abs(expected).max())
        else:
            self._assert_product(found, u, d)
        return "right"

    def _assert_product(self, found, u, d):
        subject, logits = self._model.subject, self._logits
        if subject == "EmpiricalFisher":
            self._assert_by_example(u, d.along_u[self._losses][: self._model.rows[0]])
        expected = {
            "flat_gradient": d.along_u[0],
            "GaussNewton": d.along_u[logits] @ self._head(d.value) @ d.along_v[logits],
            "Fisher": d.bend[1],
            "EmpiricalFisher": self._row_shares @ (d.along_u * d.along_v)[self._losses],
        }.get(subject, d.bend[0])
        size = np.linalg.norm(found) + (abs(d.along_u[0]) + abs(d.along_v[0])) / 10
        self._assert_close(u @ found, expected, size + d.bend_doubt[0] / self._tolerance)

    def _result(self, v):
        subject, built = self._model.subject, self._built
        if subject == "flat_gradient":
            return self._session.run(hvp_tf.flat_gradient(built.loss, self._params), self._feeds)
        options = {"outputs": built.logits} if subject == "GaussNewton" else {}
        given = {"Fisher": built.kl, "EmpiricalFisher": built.losses, "Jacobian": built.logits}
        operator = getattr(hvp_tf, subject)(given.get(subject, built.loss), self._params, **options)
        if self._model.use == "graph":
            return self._session.run(operator.matvec(v), self._feeds)
        bound = operator.bind(self._feeds)
        bound @ (2 * v)  # Later products use what the first has kept.
        drafted = bound @ v
        if subject != "Jacobian":
            bound.tune()
            self._assert_close(bound @ v, drafted, np.linalg.norm(drafted))
        return bound @ v

    def _assert_by_example(self, u, expected):
        functions = hvp_tf.per_example_gradients, diagonal_fisher
        tensors = [function(self._built.losses, self._params) for function in functions]
        rows, squares = self._session.run(tensors, self._built.feeds[0])
        self._assert_close(rows @ u, expected, np.linalg.norm(rows))
        self._assert_close(squares, np.mean(rows**2, 0), np.linalg.norm(rows) ** 2)

    def _head(self, values):
        """The Hessian of the loss, and of the KL, in the logits."""
        pairs = zip(softmax(values[self._logits].reshape(-1, 3), axis=1), self._row_shares)
        return block_diag(*(share * (np.diag(p) - np.outer(p, p)) for p, share in pairs))

    def _step(self):
        """What it subtracts from the parameters, which are then put back, and its report."""
        options = {"max_constraint": _BOUND, "damping": _DAMPING, "cg_iterations": 50}
        optimizer = hvp_tf.TrustRegion(self._built.loss, self._built.kl, self._params, **options)
        report = optimizer.step(self._feeds)
        move = self._reference.start - truth.values_of(self._params)
        truth.initialize()
        return move, report

    def _assert_step(self, move, report):
        reference, start = self._reference, self._reference.start
        before = reference(start)
        slopes = np.stack([truth.slope(reference, start, e, 1e-5) for e in np.eye(SIZE)], 1)
        gradient, jacobian = slopes[0], slopes[self._logits]
        self._assert_close(report.loss_before, before[0], 1)
        if not report.accepted:
            assert not move.any()
            # A mask's jump can defeat every candidate, but the solve must not give up.
            assert report.backtracks or np.linalg.norm(gradient) < 1e-4, report
            return
        matrix = jacobian.T @ self._head(before) @ jacobian + _DAMPING * np.eye(SIZE)
        x = np.linalg.solve(matrix, gradient)
        if np.linalg.norm(gradient) > 1e-3:
            step = x * np.sqrt(2 * _BOUND / (x @ matrix @ x)) * 0.8**report.backtracks
            self._assert_close(move, step, 10 * np.linalg.norm(step))
        hvp_tf.FlatParams(self._params).set(start - move)
        each = [self._session.run(self._built.kl, feed) for feed in self._built.feeds]
        held, measured = reference(start - move), self._model.shares @ each
        self._assert_close(
            [report.loss_after, report.constraint], [held[0], max(held[1], measured)], 0.1
        )
        assert report.loss_after < report.loss_before
        assert max(measured, report.constraint) <= _BOUND * (1 + self._tolerance)

    def _assert_close(self, found, expected, size):
        limit = self._tolerance * (size + 1e-3)
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit, equal_nan=False)
