"""Measures an operator's errors."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Sequence

import numpy as np

from hvp_tf.autodiff.backprop import or_zeros
from hvp_tf.autodiff.derivatives import central_difference
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.point import Point
from hvp_tf.checking import lines
from hvp_tf.checking.slowness import slow_routes
from hvp_tf.checking.values import Values, can_run_beside_copy, plain_point
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature, Term
from hvp_tf.errors import cause
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.settings import setting_tensor
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.program import Program, products
from hvp_tf.runtime.runner import Runner, Setting
from hvp_tf.solvers.cg import ArrayFunction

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

    def __init__(self, operator: Curvature) -> None:
        self._params = params = operator.params
        terms, loss = operator.terms, operator.loss
        self._point = point = operator.point()
        self._product = products(point, operator.trace(point).tuned(), frozen=True)
        self.slow = slow_routes(point, [term.loss for term in terms])
        gradient = tf.add_n([t.scale * point.gradient(t.loss, params) for t in terms])
        self._gradient = Program(point, [gradient], frozen=True)
        self._averaging = Averaging(point, [term.loss for term in terms])
        self._leaves = Program(point, point.leaves_of(params))
        plain = plain_point(point, terms, loss)
        own = loss if can_run_beside_copy(loss) else plain[loss]
        losses = [setting_tensor(t, tf.float64) for t in (point[loss], own)]
        self._losses = Program(point, losses, frozen=True)
        self._wide = Values(plain, terms, params, widens=True)
        late = functools.partial(Lazy, params.graph, "check", late=True)
        self._narrow = late(lambda: Values(plain, terms, params, widens=False))
        self._differenced = late(lambda: _differenced(point, terms, params))
        self._rounding = max(point.rounding(point[term.loss]) for term in terms)

    def run(
        self,
        setting: Setting,
        *,
        twice: bool,
        vouches: bool = False,
        multiply: ArrayFunction | None = None,
    ) -> Errors:
        """`multiply` is judged in the place of the operator's product, if it needs no draws.

        One that `vouches` for the batches refuses those that `bind` would.
        """
        feeds, session, team, frozen = setting
        params, rounding = self._params, self._rounding
        # In half precision, rounding sends a share ε of the relus the other way: an error of √ε.
        tolerance = max(4 * rounding**0.5, min(4 * rounding ** (1 / 3), 2e-2))
        vectors = np.random.RandomState(0).standard_normal((_LINES, params.size))
        vectors = vectors.astype(params.dtype.as_numpy_dtype).astype(np.float64)
        known = [self._losses, self._product, self._gradient, self._wide.program]
        new_runner = functools.partial(
            Runner, self._point, feeds, session, known, team=team, frozen=frozen
        )
        team.meet_over(params)
        data = new_runner(averaging=self._averaging if vouches else None)
        copy, own = data.total(self._losses)
        if not multiply or self._product.draws:
            multiply = functools.partial(self._multiply, data)
        try:
            found = np.array([multiply(v) for v in vectors], np.float64)
            (gradient,) = data.total(self._gradient)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            return Errors(tolerance, failure=cause(error))
        broken = params.unflatten(~np.isfinite(found.sum(axis=0) + gradient))
        not_finite = [variable.name for variable, part in zip(params, broken) if part.any()]
        if not_finite:
            return Errors(tolerance, not_finite)

        # Curvature that is lost in the gradient's rounding cannot be seen.
        floor = rounding ** (1 / 3) * _norm(gradient)
        # For these vectors, both sides of u·Av = v·Au are about ‖Av‖ in size.
        size, pairs = max(*map(_norm, found), floor, 1e-300), vectors @ found.T
        slope_error, product_error = self._by_values(
            data, gradient, vectors, pairs, size, tolerance
        )
        by_values = not math.isnan(product_error)
        if not by_values:
            product_error = self._by_gradients(data, vectors[0], found[0], floor, tolerance)
        repeat = math.nan
        if twice:
            repeat = _relative(self._multiply(new_runner(), vectors[0]), found[0])
        return Errors(
            tolerance,
            loss=0.0 if copy == own else _relative(copy, own, 64 * rounding / tolerance),
            gradient=slope_error,
            product=product_error,
            symmetry=float(abs(pairs[0, 1] - pairs[1, 0]) / size),
            repeat=repeat,
            by_values=by_values,
        )

    def _multiply(self, data: Runner, v: np.ndarray) -> np.ndarray:
        return data.total(self._product, v)[0].astype(np.float64)

    def _by_values(
        self,
        data: Runner,
        gradient: np.ndarray,
        vectors: np.ndarray,
        pairs: np.ndarray,
        size: float,
        tolerance: float,
    ) -> list[float]:
        """The errors of the gradient and of the products."""
        fails = data.consensus(lambda _: [self._wide_fails(data)], np.zeros(1))[0]
        values = self._narrow() if fails else self._wide
        theta = self._params.flatten(data.first(self._leaves))
        reach = 1 + _norm(theta) / math.sqrt(max(theta.size, 1))
        # At a minimum, the gradient is all rounding.
        slope_scale = _norm(gradient) + 64 * self._rounding / tolerance * size * reach

        def along(v: np.ndarray, t: float) -> float:
            return float(data.total(values.program, t * v)[0])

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

    def _wide_fails(self, data: Runner) -> bool:
        try:
            data.first(self._wide.program, np.zeros(self._params.size))
        except tf.errors.OpError:  # Some float64 kernels lack a layout or an option.
            return True
        return False

    def _by_gradients(
        self, data: Runner, v: np.ndarray, product: np.ndarray, floor: float, tolerance: float
    ) -> float:
        """The product's error by differences of the gradient, with each kink held to its side."""
        estimates, error = [], math.inf
        for stretch in _STRETCHES:
            estimates += data.total(self._differenced(), v, stretch)
            error = min(error, _relative(estimates[-1], product, floor))
            if error <= tolerance / 10:
                return error
        spread = min(_relative(a, b, floor) for a, b in zip(estimates, estimates[1:]))
        return error if error <= tolerance or error > 4 * spread else math.nan


def _differenced(point: Point, terms: Sequence[Term], params: Layout) -> Program:
    """The product by central differences of the gradient, at a multiple of the default step."""
    v, stretch = tf.placeholder(params.dtype, [params.size]), tf.placeholder(params.dtype, [])

    def change(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return central_difference(point, tensors, params, v, lambda step: stretch * step)

    def product(term: Term) -> tf.Tensor:
        if not term.linear_outputs:
            return change([point.gradient(term.loss, params)])[0]
        parts = NetworkAndHead(point, term.loss, term.outputs, params)
        return parts.pull_back(change(or_zeros(parts.head.gradient(), parts.cut)))

    total = tf.add_n([t.scale * product(t) for t in terms])
    return Program(point, [total], [v, stretch], frozen=True)


def _worst(errors: Sequence[float], tolerance: float) -> float:
    """One line can refute a claim, but it takes all to confirm it."""
    return float(np.nanmax(errors) if any(e > tolerance for e in errors) else np.max(errors))


def _norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(vector, np.float64)))


def _relative(found: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    error = _norm(found - expected) / max(_norm(found), _norm(expected), floor, 1e-300)
    return error if math.isfinite(error) else math.inf
