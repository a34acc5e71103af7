"""garage's and rllab's constrained optimizer, as a setting of the library's one step."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import Any, Iterable, Sequence

import numpy as np

import hvp_tf
from hvp_tf import Reason, StepReport
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.scopes import Once
from hvp_tf.graph.settings import check_count, check_number, check_setting
from hvp_tf.optimize.direction import Direction
from hvp_tf.optimize.line_search import LineSearch
from hvp_tf.optimize.programs import Problem
from hvp_tf.optimize.step import Step
from legacy_compat._cg import logger, old_stopping
from legacy_compat._products import WAY_OUT, HessianVectorProduct, PearlmutterHVP
from legacy_compat._shared import Reusable, alias, call_target
from legacy_compat._tensors import LazyDict, as_tuple, row_count, sliced_fun, slices


@dataclasses.dataclass(frozen=True)
class _Setup:
    inputs: tuple[tf.Tensor, ...]
    extra_inputs: tuple[tf.Tensor, ...]
    step: Once[Step]

    def batches(self, values: Sequence[Any], extras: Sequence[Any], count: int) -> hvp_tf.Batches:
        for kind, tensors, given in (
            ("", self.inputs, values),
            ("extra ", self.extra_inputs, extras),
        ):
            if len(tensors) != len(given):
                names = [tensor.name for tensor in tensors]
                raise InputError(
                    f"Expected {len(names)} {kind}inputs, for {names}, got {len(given)}."
                )
        chunks, weights = zip(*slices(values, count))
        if count == 1 and values and np.ndim(values[0]):  # Beside other workers' rows, it matters.
            weights = (max(len(values[0]), 1),)
        tensors = (*self.inputs, *self.extra_inputs)
        return hvp_tf.Batches(
            [dict(zip(tensors, (*chunk, *extras))) for chunk in chunks], weights=weights
        )


class ConjugateGradientOptimizer(Reusable):
    """Lowers a loss under one constraint, by a natural-gradient step and a line search.

    `last_report` is the `hvp_tf.StepReport` of the latest `optimize`, or None. With
    `preconditioner="kfac"`, two or three `cg_iters` do the work of ten.
    """

    _GRAPH_STATE = ("_problem", "_target", "_opt_fun", "_max_constraint_val", "last_report")

    opt_fun = alias("_opt_fun")
    # For pickles from before the option.
    _preconditioner: str | None = None

    def __init__(
        self,
        cg_iters: int = 10,
        reg_coeff: float = 1e-5,
        subsample_factor: float = 1.0,
        backtrack_ratio: float = 0.8,
        max_backtracks: int = 15,
        accept_violation: bool = False,
        hvp_approach: Any = None,
        num_slices: int = 1,
        *,
        preconditioner: str | None = None,
    ) -> None:
        if preconditioner not in (None, "kfac"):
            raise InputError(f'preconditioner must be None or "kfac", got {preconditioner!r}.')
        if preconditioner and type(hvp_approach) not in (PearlmutterHVP, type(None)):
            raise InputError('"kfac" needs the default hvp_approach, which is exact for loops too.')
        self._preconditioner = preconditioner
        check_count(cg_iters, "cg_iterations", least=1)
        check_number(reg_coeff, "reg_coeff")
        check_number(subsample_factor, "subsample_factor", positive=True)
        check_count(num_slices, "num_slices", least=1)
        self._cg_iters = cg_iters
        self._reg_coeff = reg_coeff
        self._subsample_factor = subsample_factor
        self._backtrack_ratio = backtrack_ratio
        self._max_backtracks = max_backtracks
        self._accept_violation = accept_violation
        self._search()  # It checks them.
        self._hvp_approach = PearlmutterHVP(num_slices) if hvp_approach is None else hvp_approach
        self._num_slices = num_slices
        self._constraint_name = "constraint"
        self._problem: _Setup | None = None
        self._target: Any = None
        self._opt_fun: LazyDict | None = None
        self._max_constraint_val: Any = None
        self.last_report: StepReport | None = None

    def update_opt(
        self,
        loss: tf.Tensor,
        target: Any,
        leq_constraint: tuple[tf.Tensor, Any],
        inputs: Iterable[tf.Tensor],
        extra_inputs: Iterable[tf.Tensor] | None = None,
        name: str | None = "ConjugateGradientOptimizer",
        constraint_name: str = "constraint",
    ) -> None:
        """Sets the problem. `leq_constraint` is (tensor, bound). Ops are added later."""
        constraint, bound = leq_constraint
        params = hvp_tf.FlatParams(call_target(target, "get_params"))
        check_scalar(loss, "The loss", params.graph)
        check_scalar(constraint, "The constraint", params.graph)
        check_setting(bound, "The constraint's bound", params.graph)
        inputs, extra_inputs = tuple(inputs), as_tuple(extra_inputs)
        compiled = functools.partial(hvp_tf.compile_function, inputs + extra_inputs)
        self._set_up_approach(constraint, target, inputs, extra_inputs, constraint_name)

        def new_step() -> Step:
            # A subclass may compute something else, so only the class itself is bypassed.
            is_ours = type(self._hvp_approach) is PearlmutterHVP
            problem = Problem(
                params,
                loss,
                curvature=hvp_tf.Fisher(constraint, params) if is_ours else None,
                damping=self._reg_coeff,
                stopping=old_stopping(self._cg_iters),
                preconditioner=self._preconditioner,
                way_out=WAY_OUT,
                constraint=constraint,
                bound=bound,
            )
            label = name or type(self).__name__
            return Step(label, problem, _old_scale, self._search(), write=self._write)

        self._problem = _Setup(inputs, extra_inputs, Once(new_step))
        self._target = target
        self._max_constraint_val = bound
        self._constraint_name = constraint_name
        self._opt_fun = LazyDict(
            f_loss=lambda: compiled(loss),
            f_grad=lambda: compiled(lambda: hvp_tf.flat_gradient(loss, params)),
            f_constraint=lambda: compiled(constraint),
            f_loss_constraint=lambda: compiled([loss, constraint]),
        )

    def build(self) -> ConjugateGradientOptimizer:
        """Adds the ops that `optimize` needs."""
        step = self._require(self._problem, "update_opt").step()
        step.build()
        if not step.problem.curvature and isinstance(self._hvp_approach, HessianVectorProduct):
            (self._hvp_approach.opt_fun or {}).get("f_hx_plain")
        return self

    def loss(self, inputs: Iterable[Any], extra_inputs: Iterable[Any] | None = None) -> Any:
        return self._evaluate("f_loss", inputs, extra_inputs)

    def constraint_val(
        self, inputs: Iterable[Any], extra_inputs: Iterable[Any] | None = None
    ) -> Any:
        return self._evaluate("f_constraint", inputs, extra_inputs)

    def optimize(
        self,
        inputs: Iterable[Any],
        extra_inputs: Iterable[Any] | None = None,
        subsample_grouped_inputs: Iterable[Sequence[Any]] | None = None,
        name: str | None = "optimize",
    ) -> None:
        """Takes one step. A rejected one leaves the parameters alone, and logs its reason."""
        setup, approach = self._require(self._problem, "update_opt"), self._hvp_approach
        inputs, extras = tuple(inputs), as_tuple(extra_inputs)
        batches = setup.batches(inputs, extras, self._num_slices)
        step, sample = setup.step(), self._subsample(inputs, subsample_grouped_inputs)
        step.search = self._search()  # A schedule may have changed it.
        curvature_feeds = multiply = None
        if not step.problem.curvature:
            multiply = approach.build_eval(sample + extras)
        elif sample is not inputs or approach._num_slices != self._num_slices:
            curvature_feeds = setup.batches(sample, extras, approach._num_slices)
        direction, report = step.take(batches, None, curvature_feeds, multiply=multiply)
        self.last_report = report
        log = logger.info if report.reason is Reason.ACCEPTED else logger.warning
        log("%s (Constraint %r, bound %g.)", report, self._constraint_name, direction.bound)

    def _search(self) -> LineSearch:
        return LineSearch(self._backtrack_ratio, self._max_backtracks, self._accept_violation)

    def _write(self, parameters: np.ndarray) -> None:
        call_target(self._target, "set_param_values", parameters)

    def _subsample(
        self, inputs: tuple[Any, ...], groups: Iterable[Sequence[Any]] | None
    ) -> tuple[Any, ...]:
        if self._subsample_factor >= 1:
            return inputs
        sample: list[Any] = []
        for group in [inputs] if groups is None else groups:
            rows = row_count(group)
            chosen = np.random.choice(
                rows, max(1, int(rows * self._subsample_factor)), replace=False
            )
            sample.extend(np.asarray(value)[chosen] for value in group)
        return tuple(sample)

    def _set_up_approach(
        self,
        f: tf.Tensor,
        target: Any,
        inputs: tuple[Any, ...],
        extras: tuple[Any, ...],
        label: str,
    ) -> None:
        approach = self._hvp_approach
        if isinstance(approach, HessianVectorProduct):
            approach._extra_count = len(extras)
            is_older = type(approach).update_opt is not HessianVectorProduct.update_opt
        else:
            is_older = not hasattr(approach, "update_hvp")
        arguments = {
            "f": f,
            "target": target,
            "inputs": inputs + extras,
            "reg_coeff": self._reg_coeff,
        }
        if is_older:
            approach.update_opt(**arguments)
        else:
            approach.update_hvp(**arguments, name="update_opt_" + re.sub(r"\W", "_", label))

    def _evaluate(self, key: str, inputs: Iterable[Any], extra_inputs: Iterable[Any] | None) -> Any:
        function = self._require(self._opt_fun, "update_opt")[key]
        return sliced_fun(function, self._num_slices)(inputs, extra_inputs)


def _old_scale(direction: Direction) -> np.ndarray | Reason:
    if direction.obstacle:
        return direction.obstacle
    curvature = direction.curvature + 1e-8
    return direction.scaled(math.sqrt(2 * direction.bound / curvature) if curvature > 0 else 1)
