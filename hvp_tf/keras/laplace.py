"""The Laplace approximation (MacKay, 1992), with the model linearised around its weights."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterable

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.sparse.linalg import aslinearoperator

from hvp_tf import compat, spectrum
from hvp_tf.compat import tf
from hvp_tf.curvature.by_rows import BatchRows
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.kronecker import fit, row_programs
from hvp_tf.curvature.prediction import Prediction
from hvp_tf.eager.data import feed_of
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.settings import check_number
from hvp_tf.keras import batch as one
from hvp_tf.keras.binding import TURN, check_built, check_trainable
from hvp_tf.keras.comparing import reporting_data
from hvp_tf.keras.data import Given, ModelData, as_data
from hvp_tf.keras.inverted import Dense, Inverted
from hvp_tf.keras.likelihood import NO_LOGITS, Likelihood
from hvp_tf.keras.models import Weights, check_model, fixed_rows
from hvp_tf.keras.rows import SLOW_BATCH, check_apart, check_order, few_rows
from hvp_tf.runtime import cutting, sessions
from hvp_tf.runtime.agreement import Shake, agrees, rounding_of
from hvp_tf.runtime.feeds import Batches, Mapped
from hvp_tf.runtime.runner import Runner

# Up to so many parameters, the exact mode works with the dense matrix.
_MOST_DENSE = 2048


class Laplace:
    """A Gaussian posterior over a trained model's weights, and the error bars that follow from it.

    Its precision is the Gauss-Newton matrix of the negative log-likelihood, plus `prior`·I. That
    matrix is `Kronecker`'s approximation unless `exact`. The prior's mean is zero, and it takes the
    place of the model's regularisers. `noise` is a regression's standard deviation. Each of the two
    that is None gets the value that maximises the evidence, and both are attributes afterwards.

    It keeps the weights as they are now. The other options are those of `keras.influence`.
    """

    @reporting_data()
    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        prior: float | None = None,
        noise: float | None = None,
        exact: bool = False,
        variables: Iterable[Any] | None = None,
        loss: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        tolerance: float = 1e-4,
    ) -> None:
        for name, value in (("prior", prior), ("noise", noise), ("tolerance", tolerance)):
            check_number(1 if value is None else value, name, positive=True)
        check_model(model)
        check_built(model)
        self._model, self._likelihood = model, Likelihood(model, loss)
        if self._likelihood.link and noise is not None:
            raise InputError("Only a regression has a noise. Leave it out for a classifier.")
        data = ModelData(model, Given(as_data(x, y), sample_weight, None, batch_size))
        if data.is_weighted or fixed_rows(model):
            raise InputError(
                "Laplace takes neither weights for whole batches nor a stateful model."
            )
        operator, self._batch_size = self._trace(data, variables), batch_size
        feeds, session = self._feeds(data, slice(None)), self._stage.session
        runner = Runner(self._rows.point, feeds, session, self._rows.programs)
        totals = np.zeros(2)
        batches = self._rows.batches(
            runner, lambda rows: np.add(totals, self._misfit(rows), totals)
        )
        kronecker, (misfit, count) = fit(self._rows, batches, runner), totals.tolist()
        bound = operator.bind(feeds, session) if exact else None

        size = operator.shape[0]
        dense = Dense(bound) if exact and size <= _MOST_DENSE else None
        values = dense.values if dense else kronecker.eigenvalues
        length = float(np.sum(operator.params.get(session).astype(float) ** 2))
        # The likelihood's scale, which for a Gaussian is 1 / noise².
        scale = 1.0 if self._likelihood.link else noise and float(noise) ** -2
        self.prior, self._scale = _by_evidence(values, length, misfit, count, prior, scale)
        self.noise = None if self._likelihood.link else self._scale**-0.5
        damping = self.prior / self._scale
        if dense:
            dense.damping = damping
        self._inverted = dense or Inverted(kronecker, bound, damping, tolerance)

        def evidence() -> spectrum.Estimate:
            volume = spectrum.Estimate(np.log(values + damping).sum(), 0.0)
            if exact and size > _MOST_DENSE:
                volume = _log_volume(bound, kronecker, damping)
            likelihood = count * math.log(self._scale / (2 * math.pi)) / 2 - self._scale * misfit
            rest = self.prior * length + volume.value - size * math.log(damping)
            return spectrum.Estimate(float(likelihood - rest / 2), volume.error / 2)

        self._evidence = Once(evidence)

    @property
    def log_evidence(self) -> float:
        """The logarithm of the data's marginal likelihood, to compare models by."""
        return float(self._evidence().value)

    @property
    def log_evidence_error(self) -> float:
        """Its standard error where a large exact matrix's determinant is estimated, or else 0."""
        return float(self._evidence().error)

    @reporting_data()
    def predict(self, x: Any) -> Prediction:
        """The mean and variance of each output, without the noise; for a classifier, each logit."""
        data = ModelData(self._model, Given(as_data(x, None)))
        check_order(data.given)
        _check_alike(data.form[0], self._stage.form[0])
        check_apart(self._stage, [self._fit.output], data)
        runner = Runner(self._rows.point, self._feeds(data, slice(1)), self._stage.session)
        means, variances = [], []
        for rows in self._rows.batches(runner)("predicting"):
            (z,) = rows.outputs
            units = (np.arange(z[0].size).reshape(z[0].shape) == c for c in range(z[0].size))
            columns = [self._inverted.norms(rows, [np.ones_like(z) * unit]) for unit in units]
            means.append(z)
            variances.append(np.stack(columns, 1).reshape(z.shape) / self._scale)
        if len({z.shape[1:] for z in means}) > 1:
            raise InputError("The batches' outputs differ in length. Predict one batch at a time.")
        return Prediction(np.concatenate(means), np.concatenate(variances))

    def probabilities(self, x: Any) -> np.ndarray:
        """A classifier's, averaged over the posterior by the probit approximation."""
        if not self._likelihood.link:
            raise InputError("A regression has no classes. Call predict.")
        found = self.predict(x)
        return self._likelihood.link(found.mean / np.sqrt(1 + np.pi / 8 * found.variance))

    def _trace(self, data: ModelData, variables: Iterable[Any] | None) -> GaussNewton:
        with TURN, compat.outside_strategy():
            weights, chosen = Weights(self._model), Weights(self._model, variables)
            check_trainable(chosen, weights)
            widest = _widest(self._model, data)
            try:
                self._load(widest, weights, data)
            except (InputError, tf.errors.InvalidArgumentError):
                if widest == data.form:
                    raise
                self._load(data.form, weights, data)  # Some layers need to know their sizes.
        stage = self._stage
        operator = GaussNewton(self._fit.loss, stage.twins(weights), outputs=self._fit.output)
        operator = operator.block(stage.twins(chosen))
        self._rows = row_programs(operator)
        return operator

    def _load(self, form: Any, weights: Weights, data: ModelData) -> None:
        self._stage = stage = Stage([self._likelihood], form, [weights])
        stage.load()
        self._fit = fit = stage.results[self._likelihood]
        check_apart(stage, [fit.output], data)
        x = few_rows(stage, data)[:1]
        with stage.putting_back():
            (expected,) = tf.nest.flatten(self._model(*one.as_tensors(x), training=False))

        def measure(shake: Shake) -> Any:
            return sessions.run(stage.session, fit.predicted, shake(feed_of(stage.inputs[:1], x)))

        if not agrees(measure, expected.numpy(), rounding_of([fit.predicted])):
            raise InputError(
                f"Traced for an x like {form[0]}, the model gives other outputs than its eager "
                "call. Pad the data to one shape."
            )

    def _feeds(self, data: ModelData, parts: slice) -> Batches:
        most = cutting.most_rows(self._fit.loss, max(data.rows), data.longest)
        most = self._batch_size or (SLOW_BATCH if self._rows.is_slow else most)
        (pieces, rows), inputs = data.pieces(most), self._stage.inputs[parts]
        feeds: Any = Mapped(lambda batch: feed_of(inputs, batch[parts]), pieces)
        feeds = list(feeds) if isinstance(pieces, list) else feeds
        return Batches(
            feeds, weights=[1] * len(rows), reduction="sum", keep_bytes=cutting.KEEP_BYTES
        )

    def _misfit(self, rows: BatchRows) -> tuple[float, float]:
        """The negative log-likelihood, and how many numbers a regression has observed."""
        (z,), fit, link = rows.outputs, self._fit, self._likelihood.link
        # The loss's ops then start from these, and not from the data.
        feed = {**rows.run.feed, fit.output: z.astype(fit.output.dtype.as_numpy_dtype)}
        loss, margin, given = sessions.run(self._stage.session, fit[1:], feed)
        rounding = 1e-5 + 4 * self._rows.rounding
        given = link(given) if link and not self._likelihood.is_squashed else given
        if link and not np.allclose(link(z), given, atol=rounding):
            raise InputError(NO_LOGITS)
        if margin < -1e-6:
            raise InputError("Laplace needs sample weights of 0 or more, and labels in [0, 1].")
        if not np.isfinite(loss):
            raise InputError("The likelihood is not finite. Look for NaN in the targets.")
        return loss, 0 if link else rows.run(self._rows.head, np.ones_like(z))[0].sum(dtype=float)


def _log_volume(bound: Any, kronecker: Any, damping: float) -> spectrum.Estimate:
    damped = bound + aslinearoperator(damping * sparse.identity(bound.shape[0]))
    try:
        return spectrum.logdet(damped, preconditioner=kronecker.at(damping), seed=0)
    except InputError as error:
        raise InputError(
            "Rounding drowns the prior, so the exact evidence is out of reach. Use a float64 "
            "model, a larger prior or noise, or exact=False."
        ) from error


def _widest(model: Any, data: ModelData) -> Any:
    """The data's form, with the floats and the free sizes that the model's inputs declare."""
    x, *rest = data.form
    specs, declared = tf.nest.flatten(x), one.members(getattr(model, "inputs", None))
    if isinstance(x, dict) and specs[1:]:
        named = getattr(model, "input", None)
        named = named if isinstance(named, dict) else {each.name: each for each in declared}
        declared = one.members([named.get(name) for name in sorted(x)])
    if len(specs) != len(declared):
        return data.form

    def widened(spec: Any, own: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or len(spec.shape) != len(own.shape):
            return spec
        is_cast = tf.as_dtype(own.dtype).is_floating and (
            spec.dtype.is_integer or spec.dtype.is_bool
        )
        shape = [free and size for size, free in zip(spec.shape, own.shape)]
        return tf.TensorSpec(shape, own.dtype if is_cast else spec.dtype)

    return (tf.nest.pack_sequence_as(x, list(map(widened, specs, declared))), *rest)


def _check_alike(given: Any, traced: Any) -> None:
    """Feeding goes by position, and would turn any number into a boolean."""

    def fits(new: Any, old: Any) -> bool:
        is_same = type(new) is type(old) and new.shape.is_compatible_with(old.shape)
        return is_same and (new.dtype.is_bool or not old.dtype.is_bool)

    with contextlib.suppress(TypeError, ValueError):
        if all(tf.nest.flatten(tf.nest.map_structure(fits, given, traced))):
            return
    raise InputError(
        f"Laplace was built for an x like {traced}, and this one is {given}. Give both in one form."
    )


def _by_evidence(
    values: np.ndarray, length: float, misfit: float, count: float, prior: Any, scale: Any
) -> tuple[float, float]:
    """The prior and the scale. The evidence is concave in their logarithms, with one maximum."""

    def pair(log_ratio: float) -> tuple[float, float]:
        ratio = math.exp(log_ratio)
        own = scale or (prior / ratio if prior else count / (2 * misfit + ratio * length))
        return prior or ratio * own, own

    def excess(log_ratio: float) -> float:
        precision, own = pair(log_ratio)
        determined = np.sum(values / (values + math.exp(log_ratio)))  # Parameters, by the data.
        return float(determined - (count - 2 * own * misfit if prior else precision * length))

    if prior and scale:
        return float(prior), float(scale)
    top = math.log(values.max() or 1.0)
    ends = top - 40, top + 40
    if not (length or misfit) or excess(ends[0]) * excess(ends[1]) >= 0:
        raise InputError(
            "The evidence has no maximum, as when the weights are zero or the fit is perfect. Give "
            "prior=..., and for a regression noise=... too."
        )
    return pair(brentq(excess, *ends, xtol=1e-10))
