"""The constrained optimizer of garage and rllab, built on hvp_tf's trust-region step."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import Any, Callable, Iterable, Sequence

import numpy as np

import hvp_tf
from hvp_tf import Reason, StepReport
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.settings import check_count, check_number, check_setting
from hvp_tf.optimize.direction import Direction, Problem
from hvp_tf.optimize.step import LineSearch, Step
from legacy_compat._cg import logger, old_stopping
from legacy_compat._products import WAY_OUT, HessianVectorProduct, PearlmutterHVP, is_plain
from legacy_compat._shared import Reusable, alias, call_target
from legacy_compat._tensors import LazyDict, as_tuple, row_count, sliced_fun, slices

_IN_THE_STEP = frozenset(["f_grad", "f_loss", "f_loss_constraint"])
_NEEDS_DEFAULT = '"kfac" needs the default hvp_approach, unchanged. It is exact for loops too.'


@dataclasses.dataclass(frozen=True)
class _Search(LineSearch):
    bound: float | None = None

    def along(self, direction: Direction, *arguments: Any) -> Any:
        return super().along(_bounded(direction, self.bound), *arguments)


@dataclasses.dataclass(frozen=True)
class _Setup:
    inputs: tuple[tf.Tensor, ...]
    extra_inputs: tuple[tf.Tensor, ...]
    # For a count of iterations, and a damping; or None, where the approach gives the products.
    step: Callable[[int, Any], Step]
    bound: Any
    damping: float
    # The functions that the step does the work of, as set-up left them.
    functions: LazyDict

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
            raise InputError(_NEEDS_DEFAULT)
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
        """Sets the loss and `leq_constraint`, which is (tensor, bound). Ops are added later."""
        constraint, bound = leq_constraint
        params = hvp_tf.FlatParams(call_target(target, "get_params"))
        check_scalar(loss, "The loss", params.graph)
        check_scalar(constraint, "The constraint", params.graph)
        check_setting(bound, "The constraint's bound", params.graph)
        inputs, extra_inputs = tuple(inputs), as_tuple(extra_inputs)
        compiled = functools.partial(hvp_tf.compile_function, inputs + extra_inputs)
        self._set_up_approach(constraint, target, inputs, extra_inputs, constraint_name)

        @functools.lru_cache(maxsize=None)
        def new_step(iterations: int, damping: Any) -> Step:
            check_count(iterations, "cg_iterations", least=1)
            problem = Problem(
                params,
                loss,
                curvature=None if damping is None else hvp_tf.Fisher(constraint, params),
                damping=damping or 0.0,
                stopping=old_stopping(iterations),
                preconditioner=self._preconditioner,
                way_out=WAY_OUT,
                constraint=constraint,
                bound=bound,
            )
            label = name or type(self).__name__
            return Step(label, problem, _old_scale, self._search(), write=self._write)

        self._target = target
        self._max_constraint_val = bound
        self._constraint_name = constraint_name
        self._opt_fun = LazyDict(
            f_loss=lambda: compiled(loss),
            f_grad=lambda: compiled(lambda: hvp_tf.flat_gradient(loss, params)),
            f_constraint=lambda: compiled(constraint),
            f_loss_constraint=lambda: compiled([loss, constraint]),
        )
        self._problem = _Setup(
            inputs, extra_inputs, new_step, bound, self._reg_coeff, self._opt_fun
        )

    def build(self) -> ConjugateGradientOptimizer:
        """Adds the ops that `optimize` needs."""
        step = self._step(self._require(self._problem, "update_opt"))
        step.build()
        if not step.problem.curvature and isinstance(self._hvp_approach, HessianVectorProduct):
            (self._hvp_approach.opt_fun or {}).get("f_hx_plain")
        return self

    def loss(self, inputs: Iterable[Any], extra_inputs: Iterable[Any] | None = None) -> Any:
        """Evaluates the loss on these inputs."""
        return self._evaluate("f_loss", inputs, extra_inputs)

    def constraint_val(
        self, inputs: Iterable[Any], extra_inputs: Iterable[Any] | None = None
    ) -> Any:
        """Evaluates the constraint on these inputs."""
        return self._evaluate("f_constraint", inputs, extra_inputs)

    def optimize(
        self,
        inputs: Iterable[Any],
        extra_inputs: Iterable[Any] | None = None,
        subsample_grouped_inputs: Iterable[Sequence[Any]] | None = None,
        name: str | None = "optimize",
    ) -> None:
        """Takes one step. A rejected step leaves the parameters unchanged, and logs the reason."""
        setup, approach = self._require(self._problem, "update_opt"), self._hvp_approach
        inputs, extras = tuple(inputs), as_tuple(extra_inputs)
        batches = setup.batches(inputs, extras, self._num_slices)
        step, sample = self._step(setup), self._subsample(inputs, subsample_grouped_inputs)
        # A schedule may have changed any setting.
        bound = None if self._max_constraint_val is setup.bound else self._max_constraint_val
        if bound is not None:
            check_number(bound, "A new _max_constraint_val")
        step.scale, step.search = functools.partial(_old_scale, bound=bound), self._search(bound)
        curvature_feeds = multiply = None
        if not step.problem.curvature:
            multiply = approach.build_eval(sample + extras)
        elif sample is not inputs or approach._num_slices != self._num_slices:
            curvature_feeds = setup.batches(sample, extras, approach._num_slices)
        direction, report = step.take(batches, None, curvature_feeds, multiply=multiply)
        self.last_report = report
        log = logger.info if report.reason is Reason.ACCEPTED else logger.warning
        bound = _bounded(direction, bound).bound
        log("%s (Constraint %r, bound %g.)", report, self._constraint_name, bound)

    def _step(self, setup: _Setup) -> Step:
        """The one that suits the present settings."""
        if self._opt_fun is not setup.functions or setup.functions.replaced & _IN_THE_STEP:
            raise InputError(
                f"optimize would not call your own {sorted(_IN_THE_STEP)} in _opt_fun. Give "
                "update_opt the loss and the constraint that you mean."
            )
        if is_plain(self._hvp_approach):
            return setup.step(self._cg_iters, setup.damping)
        if self._preconditioner:
            raise InputError(_NEEDS_DEFAULT)
        return setup.step(self._cg_iters, None)

    def _search(self, bound: float | None = None) -> LineSearch:
        return _Search(self._backtrack_ratio, self._max_backtracks, self._accept_violation, bound)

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


def _bounded(direction: Direction, bound: float | None) -> Direction:
    """With a `bound` that has taken the place of the graph's."""
    return direction if bound is None else dataclasses.replace(direction, bound=float(bound))


def _old_scale(direction: Direction, bound: float | None = None) -> np.ndarray | Reason:
    direction = _bounded(direction, bound)
    if direction.obstacle:
        return direction.obstacle
    curvature = direction.curvature + 1e-8
    return direction.scaled(math.sqrt(2 * direction.bound / curvature) if curvature > 0 else 1)
