"""Tests an operator on the user's own data, and words what it finds."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from hvp_tf import compat
from hvp_tf.checking.blame import op_at_fault
from hvp_tf.checking.examination import Errors, Examination
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.operator import Operator
from hvp_tf.errors import InputError, InputTypeError, UnsupportedOpError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.refusal import describe
from hvp_tf.graph.scopes import Lazy
from hvp_tf.rules.paths import smooth_ancestors
from hvp_tf.rules.rule import epsilon
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.runner import Setting
from hvp_tf.runtime.team import Team, binding_team


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """What `check` found. The errors are relative, and NaN where they could not be measured."""

    problems: tuple[str, ...]
    # Trainable variables that the loss uses and the operator lacks. That may be meant.
    left_out: tuple[str, ...] = ()
    repeat_error: float = math.nan
    symmetry_error: float = math.nan
    difference_error: float = math.nan
    loss_error: float = math.nan
    gradient_error: float = math.nan
    # Whether differences of the loss's values judged the products, or else those of its gradient.
    by_values: bool = False
    # What makes products take a slow route, though they are right.
    slow: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = [f"- {problem}" for problem in (*self.problems, *self.slow)]
        if self.left_out:
            lines.append(
                f"- The loss also uses the trainable variables {', '.join(self.left_out)}, which "
                "are held constant. Add them to params, unless that is meant."
            )
        if self.ok and not self.by_values:
            lines.append("- Kinks or rounding hide the curvature in the loss's values.")
        agreement = (
            f"and agree with differences of the {'loss' if self.by_values else 'gradient'} (to "
            f"{self.difference_error:.0e})"
            if math.isfinite(self.difference_error)
            else "but no differences could judge them"
        )
        verdict = (
            f"The operator passed: products are finite, repeatable, symmetric (to "
            f"{self.symmetry_error:.0e}) {agreement}."
        )
        return "\n".join([verdict if self.ok else "The operator failed its check.", *lines])


def check(
    operator: Any,
    feeds: Feeds = None,
    session: Any = None,
    *,
    all_reduce: Any = None,
    joint: bool = False,
) -> CheckReport:
    """Tests that undamped products are finite, repeatable, symmetric and true to the loss.

    It takes a curvature operator and its data, or whatever a `bind` has returned. `all_reduce` and
    `joint` bring in other processes' data, as in `bind`.
    """
    if hasattr(type(operator), "binding"):
        if not (feeds is None and session is None and all_reduce is None) or joint:
            raise InputError("A bound operator has its data and session. Give check nothing else.")
        graph_form, setting, multiply = operator.binding
        return setting.team.attempt(lambda: _check(graph_form, setting, multiply=multiply))
    if not (isinstance(operator, Operator) and operator.is_curvature):
        raise InputTypeError(
            f"check takes an operator, such as Hessian, or what bind returns; got {operator!r}."
        )
    with operator.on(session, feeds) as (graph_form, session, feeds):
        setting = Setting(feeds, session, binding_team(session, all_reduce, joint))
        # In eager code, all that runs an operator fixes its draws.
        return setting.team.attempt(
            lambda: _check(graph_form, setting, twice=graph_form is operator)
        )


def check_first_batch(bound: Any) -> CheckReport:
    """Tests a bound operator's ops, at a fraction of the cost."""
    operator, setting, _ = bound.binding
    return _check(operator, setting._replace(feeds=next(iter(setting.feeds.feeds))))


def _check(
    operator: Curvature, setting: Setting, *, twice: bool = False, multiply: Any = None
) -> CheckReport:
    feeds, session, team, _ = setting
    left_out = _left_out(operator)
    # A cluster's graph is final before any session could run a check.
    examination = Lazy(
        operator.params.graph, "check", lambda: operator.cached(Examination), late=True
    )
    try:
        errors = examination().run(setting, twice=twice, vouches=True, multiply=multiply)
    except UnsupportedOpError as error:
        return CheckReport((str(error),), left_out)

    problems = []
    if errors.has_wrong_number:
        problems.append(f"{_symptom(errors)} {_cause(operator, feeds, session, team)}")
    if errors.repeat > math.sqrt(epsilon(operator.dtype)):
        problems.append(
            f"The operator is random: two runs differ by {errors.repeat:.0e}. Turn dropout off, "
            "and feed one batch instead of an iterator's. Within one cg solve, one step or one "
            "bind, the draws are fixed and the products are consistent."
        )
    if errors.symmetry > errors.tolerance:
        problems.append(
            f"The operator is not symmetric (error {errors.symmetry:.0e}), so cg cannot be trusted "
            "with it. Look for a custom gradient that is not a true one, or a FiniteDifference "
            "step that is too large or too small."
        )
    return CheckReport(
        tuple(problems),
        left_out,
        repeat_error=errors.repeat,
        symmetry_error=errors.symmetry,
        difference_error=errors.product,
        loss_error=errors.loss,
        gradient_error=errors.gradient,
        by_values=errors.by_values and not (errors.not_finite or errors.failure),
        slow=examination().slow,
    )


def _symptom(errors: Errors) -> str:
    if errors.failure:
        return f"The loss runs, but its derivatives do not: {errors.failure}."
    if errors.not_finite:
        return (
            f"Products are not finite, in {', '.join(errors.not_finite)}. Look for NaN in the data "
            "or the variables, and for a log, root, norm or division at zero."
        )
    if errors.loss > errors.tolerance:
        return f"The copy of the loss disagrees with the loss itself (error {errors.loss:.0e})."
    if errors.gradient > errors.tolerance:
        return f"The gradient disagrees with differences of the loss (error {errors.gradient:.0e})."
    source = "loss" if errors.by_values else "gradient"
    return f"Products disagree with differences of the {source} (error {errors.product:.0e})."


def _cause(operator: Curvature, feeds: Feeds, session: Any, team: Team) -> str:
    if operator.params.graph.finalized:
        return (
            "To learn which op is at fault, run check before the graph is finalised, and so "
            "without a cluster."
        )
    culprit = op_at_fault(operator, feeds, session, team)
    if culprit is not None:
        return f"The first op at fault is {describe(culprit)}. Write that part with other ops."
    return (
        "No one op is at fault. Run this check on the model in float64: if it passes, rounding was "
        "the cause. For a FiniteDifference, try the default step."
    )


def _left_out(operator: Curvature) -> tuple[str, ...]:
    used = set(smooth_ancestors([term.loss for term in operator.terms]))
    used.difference_update(compat.variable_source(variable).op for variable in operator.all_params)
    trainable = operator.params.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    return tuple(v.name for v in plain_variables(trainable) if compat.variable_source(v).op in used)
