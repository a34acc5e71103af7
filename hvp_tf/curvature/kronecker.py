"""EK-FAC (George et al., 2018): a matrix's diagonal, in the eigenvectors of K-FAC's factors."""

from __future__ import annotations

import contextlib
import copy
import math
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvp_tf.curvature.bound import BoundOperator
from hvp_tf.curvature.by_rows import BatchRows, NotByRowsError, RowPrograms, finite
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.symmetric import Factored
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.settings import check_count, check_number, setting_tensor
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds, listed
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.runner import Runner
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.layer_rows import Basis
from hvp_tf.solvers.solution import Solution

# A wider factor's eigenvectors would take minutes, so that side keeps its own axes.
_WIDEST = 4097
# Rows times backward passes. Beyond this, drawing adds little to the approximation's own error.
_DRAWS = 2048
# Of a batch in which each row takes a backward pass over them all.
_MOST_SLOW_ROWS = 256


class Kronecker(Operator):
    """An approximation of `operator` + damping·I whose solves and determinant cost almost nothing.

    `operator` is a GaussNewton, a Fisher or an EmpiricalFisher. Each dense or convolutional layer
    gets one block, and other variables get their diagonal. `passes` is the number of backward
    passes over the data. Unless there is one for each output of a row, they draw signs by `seed`.

    Given a bound operator, this returns the bound approximation, with the same random draws.
    """

    def __new__(cls, operator: Any = None, **options: Any) -> Any:
        if isinstance(operator, BoundOperator):
            return cls(operator.binding.operator, **options).beside(operator)
        return super().__new__(cls)

    def __init__(
        self, operator: Any, *, damping: float = 0.0, passes: int | None = None, seed: int = 0
    ) -> None:
        if not (isinstance(operator, Operator) and operator.is_curvature):
            raise InputTypeError(f"Kronecker takes an operator, as GaussNewton; got {operator!r}.")
        check_number(damping, "damping")
        check_count(seed, "seed")
        check_count(1 if passes is None else passes, "passes", least=1)
        self.operator, self.damping, self._passes, self._seed = operator, damping, passes, seed
        super().__init__(operator.params)

    def use(self, consumer: Callable[..., Any]) -> Any:
        raise InputError('Kronecker has no tensors: bind it. A graph has preconditioner="kfac".')

    def add_ops(self) -> None:
        if hasattr(self.operator, "terms"):  # It has tensors.
            row_programs(self.operator)

    @contextlib.contextmanager
    def on(self, session: Any, feeds: Any) -> Iterator[tuple[Any, ...]]:
        with self.operator.on(session, feeds) as (operator, *rest):
            self.params, made = self.operator.params, copy.copy(self)
            made.operator = operator
            yield (made, *rest)

    def bind(self, *arguments: Any, **options: Any) -> Any:
        """The approximation on these data, with the arguments of the operator's own `bind`."""
        if options.keys() - {"feeds", "session"}:
            return self.beside(self.operator.bind(*arguments, **options))
        return super().bind(*arguments, **options)

    def beside(self, bound: BoundOperator) -> BoundKronecker:
        """On the data, the draws and the weights of the operator once it is `bound`."""
        _require_alone(bound.team)
        rows, runner, damping = bound.by_rows()
        found = self._fitted(_whole(rows), runner, damping)
        found.params = bound.params
        return found

    def bound(self, feeds: Feeds, session: Any, team: Team) -> BoundKronecker:
        _require_alone(team)
        rows, averaging, damping = self.operator.cached(_programs)
        runner = Runner(rows.point, feeds, session, rows.programs, averaging=averaging)
        return self._fitted(rows, runner, runner.first(damping)[0])

    def _fitted(self, rows: RowPrograms, runner: Runner, damping: Any) -> BoundKronecker:
        bound = fit(rows, rows.batches(runner), runner, self._passes, self._seed)
        return bound.at(float(damping) + self.damping)


def _require_alone(team: Team) -> None:
    if not team.is_alone:
        raise InputError('Kronecker works in one process. Several have preconditioner="kfac".')


def row_programs(operator: Any) -> RowPrograms:
    """Of an operator over tensors. They need none of the ops of its products."""
    return operator.cached(_programs)[0]


def _programs(operator: Any) -> tuple[RowPrograms, Averaging, Program]:
    rows = _whole(RowPrograms.of(operator, operator.point()))
    damping = rows.program([setting_tensor(operator.damping, operator.dtype)])
    return rows, Averaging(rows.point, [term.loss for term in operator.terms]), damping


def _whole(rows: RowPrograms | None) -> RowPrograms:
    if not (rows and rows.form.is_whole):
        raise InputTypeError(
            "Kronecker needs one GaussNewton, Fisher or EmpiricalFisher, whose outputs have a "
            'row for each example. With Keras, pass matrix="gauss_newton".'
        )
    return rows


def fit(
    programs: RowPrograms, batches: Any, runner: Runner, passes: Any = None, seed: int = 0
) -> Any:
    """The bound approximation, with no damping."""
    random, feeds = np.random.default_rng(seed), listed(runner.setting.feeds).feeds
    count, length = 0, len(feeds) if isinstance(feeds, Sequence) else 1

    def seeds(rows: BatchRows, total: int) -> Any:  # Where a loss bends downwards is left out.
        found = rows.root().seeds(passes or math.ceil(_DRAWS / total), random)
        return (pair for pair in found if pair[0] > 0)

    factors: Any = [[0.0, 0.0] for _ in programs.layers]
    for rows in batches("Kronecker's factors"):
        count += rows.count
        if programs.is_slow and rows.count > _MOST_SLOW_ROWS:
            raise NotByRowsError(
                "Each row takes a backward pass over its whole batch, as with a recurrent "
                "layer or batch statistics. Give the data in batches of about 16 rows, and at "
                f"most {_MOST_SLOW_ROWS}."
            )
        expected = max(count, rows.count * length)  # All the rows, as far as that is known.
        for share, each in seeds(rows, expected) if factors else ():
            rows.backward(each)
            for pair, layer in zip(factors, rows.layers):
                moments = layer.moments(_WIDEST)
                pair[:] = [old + rows.weight * share * new for old, new in zip(pair, moments)]
    bases = [Basis(*map(_eigenvectors, pair)) for pair in factors]

    size, shapes = programs.params.size, [layer.shape for layer in programs.layers]
    bound = BoundKronecker(programs, list(zip(shapes, bases)))
    direct = np.zeros(size)
    for rows in batches("Kronecker"):
        bound.eigenvalues += rows.weight * bound.turn(rows).squares(seeds(rows, count))
        direct += rows.weight * np.maximum(rows.direct()[0], 0)
    if direct.any():
        bound.eigenvalues += bound.turned(direct[None], np.square)[0]
    bound.eigenvalues *= programs.form.scale / runner.divisor
    return bound


def _eigenvectors(factor: Any) -> np.ndarray | None:
    """None if it is too wide, or if there were no rows."""
    return np.linalg.eigh(finite(factor))[1] if np.ndim(factor) else None


class BoundKronecker(Factored):
    """Its `eigenvalues` lack the `damping`. A method's own `damping` takes the place of that."""

    def __init__(self, programs: RowPrograms, blocks: Sequence[Any]) -> None:
        self.params = params = programs.params
        super().__init__(np.dtype(programs.dtype), (params.size,) * 2)
        self._order, self._places, self._blocks = programs.order, programs.places, blocks
        self._ends = np.cumsum([np.prod(shape) for shape, _ in blocks], dtype=int)
        self.eigenvalues, self.damping = np.zeros(params.size), 0.0

    def solve(self, b: Any, *, damping: float | None = None, **options: Any) -> Solution:
        """In closed form, for a vector or a matrix of columns."""
        return Factored.solve(self.at(damping), b, **options)

    def logdet(self, *, damping: float | None = None) -> float:
        return -float(np.log(self.at(damping).powers(-1)).sum())

    def sample(
        self, count: int = 1, *, damping: float | None = None, seed: int | None = None
    ) -> np.ndarray:
        """Rows from the Gaussian with mean zero whose precision is this matrix."""
        check_count(count, "count", least=1)
        noise = np.random.default_rng(seed).standard_normal((count, self.shape[0]), self.dtype)
        return self.at(damping).power_rows(noise, -0.5)

    def at(self, damping: float | None) -> BoundKronecker:
        other = copy.copy(self)
        other.damping = self.damping if damping is None else damping
        check_number(other.damping, "damping")
        return other

    def damped(self, extra: float) -> BoundKronecker:
        return self.at(self.damping + extra)

    def power_rows(self, rows: np.ndarray, exponent: float) -> np.ndarray:
        turned = self.turned(np.take(rows, self._order, 1), np.asarray)
        turned *= self.powers(exponent).astype(self.dtype)
        return np.take(self.turned(turned, np.transpose), self._places, 1)

    def powers(self, exponent: float) -> np.ndarray:
        """Of the damped eigenvalues."""
        values = self.eigenvalues + self.damping
        if exponent < 0 and values.min() <= np.finfo(self.dtype).eps ** 2 * values.max():
            raise InputError("The approximation is singular. Give it a positive damping.")
        return values**exponent

    def scales(self) -> list[np.ndarray]:
        """With these, the `norms` of rows that it has turned are gᵀ·A⁻¹·g."""
        return np.split(self.powers(-1).astype(self.dtype), self._ends)

    def turn(self, rows: BatchRows) -> BatchRows:
        for layer, (_, basis) in zip(rows.layers, self._blocks):
            layer.turn(basis)
        return rows

    def turned(self, rows: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """In place, by each layer's basis after a `change`."""
        for part, (shape, basis) in zip(np.split(rows, self._ends, 1), self._blocks):
            changed = Basis(*(side if side is None else change(side) for side in basis))
            part[:] = changed.turn(part.reshape(-1, *shape)).reshape(part.shape)
        return rows
