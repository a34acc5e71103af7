"""A curvature matrix on fixed data and parameters, as a SciPy operator."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any, Iterable, NamedTuple

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import linear_map
from hvp_tf.curvature.by_rows import RowPrograms
from hvp_tf.curvature.symmetric import Symmetric
from hvp_tf.graph.scopes import Lazy, Once
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds, is_single
from hvp_tf.runtime.program import Program, products
from hvp_tf.runtime.runner import Runner, Setting
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.cg import ArrayFunction
from hvp_tf.solvers.kfac import is_kfac

# Tuning one op costs what it saves in products that read so many bytes, or in so many tiny ones.
_OP_BYTES = 2**21
_MOST_DRAFTED = 300
# These read what the user may change, and what no feed can freeze.
_READS_OUTSIDE = re.compile("PyFunc|LookupTable|ReadFile|MatchingFiles")


class Binding(NamedTuple):
    """What `check` needs of anything bound: it claims that `multiply` is `operator`, undamped."""

    operator: Any
    setting: Setting
    multiply: ArrayFunction


class BoundPrograms:
    """Damping stays apart from the products, to be added once for all the batches.

    Tuning takes as long as many small products, so the first ones come from a draft.
    """

    def __init__(self, operator: Any) -> None:
        def preconditioned(extra: float) -> Program:
            inverse = linear_map(operator.kfac(point, damping + extra), layout.dtype, [layout.size])
            return products(point, inverse, frozen=True)

        def tuned(single: Program | None = None) -> Program:
            return products(point, operator.tuned(), frozen=True, single=single)

        (point, trace, damping), layout = operator.traced(), operator.params
        self.point, leaves = point, point.leaves_of(layout)
        self.averaging = Averaging(point, [term.loss for term in operator.terms])
        late = functools.partial(Lazy, layout.graph, late=True)
        self._draft = late("draft", lambda: products(point, trace.draft(), frozen=True))
        self._product = late("tuned", tuned)
        self.several = late("matmat", lambda: tuned(self.product))
        self.kfac = functools.lru_cache(None)(lambda e: late("kfac", lambda: preconditioned(e)))
        self.rows = late("rows", lambda: RowPrograms.of(operator, point))
        self.loss = Program(point, [point.scalar(operator.loss)], leaves, frozen=True)
        self.leaves, self.damping = Program(point, leaves), Program(point, [damping])
        self._is_repeatable = Once(lambda: all(map(_is_repeatable, [self._draft(), self.loss])))
        # The share of tuning's cost that the draft's products have wasted, in all binds.
        self._wasted = 0.0 if trace.tuning else 1.0

    @property
    def product(self) -> Program:
        self._wasted = 1.0
        return self._product()

    def draft(self, count: int = 0, kept_bytes: int = 0) -> Program | None:
        """For `count` more products that each read so many bytes. None once tuning is due.

        It goes by no clock, so that a seeded job rounds alike in every run.
        """
        if self._wasted < 1:
            draft = self._draft()
            self._wasted += count * (1 / _MOST_DRAFTED + kept_bytes / _OP_BYTES / len(draft.ops))
            if self._wasted < 1 and self._is_repeatable():
                return draft
        return None


def _is_repeatable(program: Program) -> bool:
    """Whether another program, computed later from the same feed, surely has the same values."""
    kinds = {kind for op in program.ops for kind in compat.op_types(op)}
    return not (program.draws or program.doubtful or any(map(_READS_OUTSIDE.search, kinds)))


class BoundOperator(Symmetric):
    def __init__(self, operator: Any, feeds: Feeds, session: Any, team: Team) -> None:
        self._operator, programs = operator, operator.programs()
        self._programs, self.params, self.team = programs, operator.params, team
        super().__init__(np.dtype(self.params.dtype.as_numpy_dtype), (self.params.size,) * 2)
        # One batch is held whole, so the tuned product's residuals can be computed from it later.
        draft = programs.draft() if team.is_alone and is_single(feeds) else None
        self._is_draft, self._lock = bool(draft), threading.RLock()
        self._runner = self._new_runner(draft or programs.product, Setting(feeds, session, team))
        self._exact_diagonal: Any = None
        self._start: list[np.ndarray] = []
        team.attempt(self._freeze)

    @property
    def binding(self) -> Binding:
        def multiply(v: np.ndarray) -> np.ndarray:
            return self._total(self._tuned(), v)

        return Binding(self._operator, self._runner.setting, multiply)

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            draft = self._is_draft and self._programs.draft(len(rows), self._runner.kept_bytes)
            product = draft or self._tuned()
            if len(rows) == 1:  # One vector goes past the loop, which would cost it a tenth more.
                found = self._total(product, rows[0])[None]
            elif draft:
                found = np.stack([self._total(draft, row) for row in rows])
            else:
                found = self._total(self._programs.several(), rows)
        return found + self._damping * rows if self._damping else found

    def known_diagonal(self, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        programs, found = self._programs, self._exact_diagonal
        if not found and self.team.is_alone and programs.rows():
            if programs.loss.doubtful:  # A first product raises if two runs differ.
                self.multiply_rows(np.ones((1, self.shape[0]), self.dtype))
            found = programs.rows().diagonals(self._runner, passes, random)
            self._exact_diagonal = found if isinstance(found, list) else None
        return found and (each + float(self._damping) for each in found)

    def by_rows(self) -> tuple[RowPrograms | None, Runner, Any]:
        """With the runner that holds its draws, and its damping."""
        return self._programs.rows(), self._runner, self._damping

    def losses_after(self, moves: Iterable[np.ndarray]) -> np.ndarray:
        """The loss at the bound parameters plus each move, with the same random draws."""
        start = self.params.flatten(self._start or self._runner.first(self._programs.leaves))
        points = (self.params.unflatten(start + move) for move in moves)
        return np.array([self._total(self._programs.loss, *each) for each in points])

    def tune(self) -> None:
        """Speeds up the products now, and not only once enough of them have been made to repay it.

        The matrix stays the same, to rounding.
        """
        with self._lock:
            if self._is_draft:  # Its residuals are freed before the new ones are computed.
                self._runner = self._new_runner(self._programs.product, self._runner.setting)
                self._is_draft = False

    def _tuned(self) -> Program:
        self.tune()
        return self._programs.product

    def _new_runner(self, product: Program, setting: Setting) -> Runner:
        programs, (feeds, session, team, frozen) = self._programs, setting
        return Runner(
            programs.point,
            feeds,
            session,
            [product, programs.loss, programs.leaves],
            [product],
            team=team,
            averaging=programs.averaging,
            lasting=frozen is None,
            measures=self._is_draft and frozen is None,
            frozen=frozen,
        )

    def _freeze(self) -> None:
        self.team.meet_over(self.params)
        ((self._damping,),) = self._runner.together(self._programs.damping, freeze=True)
        if not self.team.is_alone:
            self._start = list(map(np.array, self._runner.first(self._programs.leaves)))
            self.team.combine(np.zeros(1), None, "bind", [*self._start, self._damping])

    def _total(self, program: Program, *inputs: np.ndarray) -> np.ndarray:
        return self.team.attempt(lambda: self._runner.total(program, *inputs, name="a product")[0])

    def _preconditioning(self, given: Any, damping: float = 0.0) -> ArrayFunction:
        def kfac(v: np.ndarray) -> np.ndarray:
            return self._runner.first(self._programs.kfac(float(damping))(), v)[0]

        own = kfac if is_kfac(given) else super()._preconditioning(given, damping)
        return lambda v: self.team.attempt(lambda: self._runner.consensus(own, v))
