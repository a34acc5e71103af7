"""Measures an operator's errors."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Sequence

import numpy as np

from hvp_tf.checking import lines
from hvp_tf.checking.values import Values, can_run_beside_copy, plain_point
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import FedProduct
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import cause
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.pins import draws

_LINES = 3
# No one step suits every model, so the best of these multiples of the default counts.
_STRETCHES = (0.5, 0.1, 0.02, 4.0, 0.002)


@dataclasses.dataclass(frozen=True)
class Errors:
    """Each is relative, and NaN where it could not be measured."""

    tolerance: float
    not_finite: Sequence[str] = ()
    # What a kernel of the derivatives raised.
    failure: str = ""
    loss: float = math.nan
    gradient: float = math.nan
    product: float = math.nan
    symmetry: float = math.nan
    repeat: float = math.nan
    # False where kinks or rounding hide the curvature in the values.
    by_values: bool = True

    @property
    def has_wrong_number(self) -> bool:
        errors = (self.loss, self.gradient, self.product)
        return bool(self.not_finite or self.failure) or any(
            error > self.tolerance for error in errors
        )


class Examination:
    """The operator's ops and its judges, on copies of the model that share their random draws."""

    def __init__(self, operator: Operator) -> None:
        self._params = params = operator.params
        forms, loss = operator._forms(), operator._users_loss()
        with hoisted(params.graph, "check"):
            self._point = point = operator._point()
            self._fed = fed = FedProduct(point, operator._product(point), params, None)
            self._gradient = tf.add_n([f.scale * point.gradient(f.loss, params) for f in forms])
            self._stretch = tf.placeholder(params.dtype, [], name="stretch")
            self._differenced = operator._differenced(point, fed.vector, self._stretch)
            plain = plain_point(point, forms, loss)
            own = loss if can_run_beside_copy(loss) else plain[loss]
            self._losses = [tf.reshape(tf.cast(t, tf.float64), []) for t in (point[loss], own)]
            self._wide = Values(plain, forms, params, widens=True)

        def build_narrow() -> Values:
            with hoisted(params.graph, "check"):
                return Values(plain, forms, params, widens=False)

        self._narrow = Once(build_narrow)
        self._rounding = max(point.rounding(point[form.loss]) for form in forms)
        self._draws = draws(point, [fed.result, self._gradient, *self._losses, self._wide.result])

    def run(self, feeds: Feeds, session: Any, *, twice: bool) -> Errors:
        params, rounding = self._params, self._rounding
        # In half precision, rounding sends a share ε of the relus the other way: an error of √ε.
        tolerance = max(4 * rounding**0.5, min(4 * rounding ** (1 / 3), 2e-2))
        vectors = np.random.RandomState(0).standard_normal((_LINES, params.size))
        vectors = vectors.astype(params.dtype.as_numpy_dtype).astype(np.float64)
        data = Passes(self._point, feeds, session, self._draws)
        copy, own = data.combined(self._losses)
        try:
            products = np.array([self._multiply(data, v) for v in vectors])
            (gradient,) = data.combined([self._gradient])
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            return Errors(tolerance, failure=cause(error))
        broken = params.unflatten(~np.isfinite(products.sum(axis=0) + gradient))
        not_finite = [variable.name for variable, part in zip(params, broken) if part.any()]
        if not_finite:
            return Errors(tolerance, not_finite)

        # Curvature that is lost in the gradient's rounding cannot be seen.
        floor = rounding ** (1 / 3) * _norm(gradient)
        # For these vectors, both sides of u·Av = v·Au are about ‖Av‖ in size.
        size, pairs = max(*map(_norm, products), floor, 1e-300), vectors @ products.T
        slope_error, product_error = self._by_values(
            data, gradient, vectors, pairs, size, tolerance
        )
        by_values = not math.isnan(product_error)
        if not by_values:
            product_error = self._by_gradients(data, vectors[0], products[0], floor, tolerance)
        repeat = math.nan
        if twice:
            again = Passes(self._point, feeds, session, self._draws)
            repeat = _relative(self._multiply(again, vectors[0]), products[0])
        return Errors(
            tolerance,
            loss=0.0 if copy == own else _relative(copy, own, 64 * rounding / tolerance),
            gradient=slope_error,
            product=product_error,
            symmetry=float(abs(pairs[0, 1] - pairs[1, 0]) / size),
            repeat=repeat,
            by_values=by_values,
        )

    def _multiply(self, data: Passes, v: np.ndarray) -> np.ndarray:
        return data.combined([self._fed.result], {self._fed.vector: v})[0].astype(np.float64)

    def _by_values(
        self,
        data: Passes,
        gradient: np.ndarray,
        vectors: np.ndarray,
        pairs: np.ndarray,
        size: float,
        tolerance: float,
    ) -> list[float]:
        """The errors of the gradient and of the products."""
        values = self._wide
        try:
            data.first(values.result, {values.move: 0 * vectors[0]})
        except tf.errors.OpError:  # Some float64 kernels lack a layout or an option.
            values = self._narrow()
        theta = self._params.flatten(data.first(self._point.leaves_of(self._params)))
        reach = 1 + _norm(theta) / math.sqrt(max(theta.size, 1))
        # At a minimum, the gradient is all rounding.
        slope_scale = _norm(gradient) + 64 * self._rounding / tolerance * size * reach

        def along(v: np.ndarray, t: float) -> float:
            return float(data.combined([values.result], {values.move: t * v})[0])

        found = []
        for v, curvature in zip(vectors, np.diag(pairs)):
            claims = [
                lines.Claim(float(gradient @ v), slope_scale),
                lines.Claim(curvature, size + 64 * self._rounding / tolerance * abs(curvature)),
            ]
            step = 4 * values.rounding ** (1 / 5) * (1 + abs(theta) @ abs(v) / _norm(v)) / _norm(v)
            line = functools.partial(along, v)
            found.append(lines.errors(line, claims, step, values.rounding, tolerance))
        return [_worst(errors, tolerance) for errors in zip(*found)]

    def _by_gradients(
        self, data: Passes, v: np.ndarray, product: np.ndarray, floor: float, tolerance: float
    ) -> float:
        """The product's error by differences of the gradient, with each kink held to its side."""
        estimates, error = [], math.inf
        for stretch in _STRETCHES:
            feed = {self._fed.vector: v, self._stretch: stretch}
            estimates += data.combined([self._differenced], feed)
            error = min(error, _relative(estimates[-1], product, floor))
            if error <= tolerance / 10:
                return error
        spread = min(_relative(a, b, floor) for a, b in zip(estimates, estimates[1:]))
        return error if error <= tolerance or error > 4 * spread else math.nan


def _worst(errors: Sequence[float], tolerance: float) -> float:
    """One line can refute a claim, but it takes all to confirm it."""
    return float(np.nanmax(errors) if any(e > tolerance for e in errors) else np.max(errors))


def _norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(vector, np.float64)))


def _relative(found: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    error = _norm(found - expected) / max(_norm(found), _norm(expected), floor, 1e-300)
    return error if math.isfinite(error) else math.inf
