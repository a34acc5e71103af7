"""Tests an operator on the user's own data."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import FedProduct
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import InputTypeError, UnsupportedOpError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.walk import can_vary, passes_derivatives, post_order, producers
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.pins import draws

# No one step suits every model, so the best of these multiples of the default counts.
_STRETCHES = (0.5, 0.1, 0.02, 4.0, 0.002)


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """What `check` found. The errors are relative, and NaN where they could not be measured."""

    problems: tuple[str, ...]
    # Trainable variables that the loss uses and the operator lacks. That may be meant.
    left_out: tuple[str, ...] = ()
    repeat_error: float = math.nan
    symmetry_error: float = math.nan
    difference_error: float = math.nan

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = [f"- {problem}" for problem in self.problems]
        if self.left_out:
            lines.append(
                f"- The loss also uses the trainable variables {', '.join(self.left_out)}, which "
                "are held constant. Add them to params, unless that is meant."
            )
        verdict = (
            f"The operator passed: products are finite, repeatable, symmetric (to "
            f"{self.symmetry_error:.0e}) and agree with differences "
            f"(to {self.difference_error:.0e})."
        )
        return "\n".join([verdict if self.ok else "The operator failed its check.", *lines])


class _CheckOps:
    """A product and its differences on one copy of the model, so that they share dropout masks."""

    def __init__(self, operator: Operator) -> None:
        params = operator.params
        with hoisted(params.graph, "check"):
            point = operator._point()
            self.fed = FedProduct(point, operator._product(point), params, None)
            self.stretch = tf.placeholder(params.dtype, [], name="stretch")
            self.differenced = operator._differenced(point, self.fed.vector, self.stretch)
            self.gradient = point.gradient(operator._loss, params)
            self.draws = draws(point, [self.fed.result, self.gradient])


def check(operator: Operator, feeds: Feeds = None, session: Any = None) -> CheckReport:
    """Tests that undamped products are finite, repeatable, symmetric and agree with differences."""
    if not isinstance(operator, Operator):
        raise InputTypeError(f"check takes an operator, such as Hessian, got {operator!r}.")
    left_out = _left_out(operator)
    operator._check_ops = operator._check_ops or Once(lambda: _CheckOps(operator))
    try:
        ops = operator._check_ops()
    except UnsupportedOpError as error:
        return CheckReport((str(error),), left_out)

    dtype = operator.dtype.as_numpy_dtype
    u, v = np.random.RandomState(0).standard_normal((2, operator.params.size)).astype(dtype)
    data, again = (Passes(ops.fed.point, feeds, session, ops.draws) for _ in range(2))

    def product(passes: Passes, vector: np.ndarray) -> np.ndarray:
        return passes.combined([ops.fed.result], {ops.fed.vector: vector})[0].astype(np.float64)

    au, av, (gradient,) = product(data, u), product(data, v), data.combined([ops.gradient])
    broken = operator.params.unflatten(~np.isfinite(au + av))
    names = [variable.name for variable, part in zip(operator.params, broken) if part.any()]
    if names:
        problem = (
            f"Products are not finite, in {', '.join(names)}. Look for NaN in the data or the "
            "variables, and for a log, root, norm or division at zero."
        )
        return CheckReport((problem,), left_out)

    epsilon = float(np.finfo(dtype).eps)
    # Differences of the gradient cannot see curvature that is lost in its rounding.
    floor = epsilon ** (1 / 3) * _norm(gradient)
    tolerance = 4 * epsilon ** (1 / 3)
    repeat = _relative(product(again, v), av)
    # Both sides of u·Av = v·Au are about ‖Av‖ in size, for these vectors.
    symmetry = abs(u @ av - v @ au) / max(_norm(av), _norm(au), floor, 1e-300)
    difference = math.inf
    for stretch in _STRETCHES:
        (estimate,) = data.combined([ops.differenced], {ops.fed.vector: v, ops.stretch: stretch})
        difference = min(difference, _relative(estimate, av, floor))
        if difference <= tolerance / 10:
            break

    problems = []
    if repeat > math.sqrt(epsilon):
        problems.append(
            f"The operator is random: two runs differ by {repeat:.0e}. Turn dropout off, and feed "
            "one batch instead of an iterator's. Within one cg solve, one step or one bind, the "
            "draws are fixed and the products are consistent."
        )
    if symmetry > tolerance:
        problems.append(
            f"The operator is not symmetric (error {symmetry:.0e}), so cg cannot be trusted with "
            "it. Look for a custom gradient that is not a true one, or a FiniteDifference step "
            "that is too large or too small."
        )
    if difference > tolerance:
        problems.append(
            f"Products disagree with differences of the gradient (error {difference:.0e}). Run "
            "this check on the model in float64: if it passes, rounding was the cause. If not, "
            "an op has a wrong derivative, or a kink at this point: use hvp_tf.FiniteDifference."
        )
    return CheckReport(tuple(problems), left_out, repeat, symmetry, difference)


def _norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector.astype(np.float64)))


def _relative(found: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    error = _norm(found - expected) / max(_norm(found), _norm(expected), floor, 1e-300)
    return error if math.isfinite(error) else math.inf


def _left_out(operator: Operator) -> tuple[str, ...]:
    def smooth_inputs(op: tf.Operation) -> list[tf.Operation]:
        return producers(filter(can_vary, op.inputs)) if passes_derivatives(op) else []

    used = set(post_order([operator._loss.op], smooth_inputs))
    used.difference_update(compat.variable_source(variable).op for variable in operator._whole)
    trainable = operator.params.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    return tuple(v.name for v in plain_variables(trainable) if compat.variable_source(v).op in used)
