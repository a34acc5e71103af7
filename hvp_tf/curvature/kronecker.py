"""EK-FAC (George et al., 2018): a matrix's diagonal, in the eigenvectors of K-FAC's factors."""

from __future__ import annotations

import contextlib
import copy
import math
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.autodiff.factors import Basis
from hvp_tf.compat import tf
from hvp_tf.curvature.by_rows import NotByRowsError, RowPrograms, finite, summed
from hvp_tf.curvature.operator import Operator
from hvp_tf.curvature.symmetric import Factored
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.settings import check_count, check_number, setting_tensor
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feed, Feeds
from hvp_tf.runtime.runner import Runner, Setting
from hvp_tf.runtime.team import Team
from hvp_tf.solvers.layers import find_layers
from hvp_tf.solvers.solution import Solution

# A wider factor's eigenvectors would take minutes, so that side keeps its own axes.
_WIDEST = 4097
# Of a layer's rows in one batch, for its factors. The eigenvalues come from all of them.
_SAMPLE_ROWS = 2**15
# Rows times backward passes. Beyond this, drawing adds little to the approximation's own error.
_DRAWS = 4096
# Of a batch in which each row takes a backward pass over them all.
MOST_SLOW_ROWS = 256


class Kronecker(Operator):
    """An approximation of `operator` + damping·I whose solves and determinant cost almost nothing.

    `operator` is a GaussNewton, a Fisher or an EmpiricalFisher. Each dense or convolutional layer
    gets one block, and other variables get their diagonal. `passes` is the number of backward
    passes over the data. Unless there is one for each output of a row, they draw signs by `seed`.

    Given a bound operator, this returns the bound approximation.
    """

    def __new__(cls, operator: Any = None, **options: Any) -> Any:
        if not hasattr(type(operator), "binding"):
            return super().__new__(cls)
        if not hasattr(operator, "losses_after"):
            raise InputTypeError(f"Kronecker takes a curvature matrix, not {operator!r}.")
        over_tensors, setting, _ = operator.binding
        bound = cls(over_tensors, **options)._fitted(setting)
        bound.params = operator.params
        return bound

    def __init__(
        self, operator: Any, *, damping: float = 0.0, passes: int | None = None, seed: int = 0
    ) -> None:
        if not (isinstance(operator, Operator) and operator.is_curvature):
            raise InputTypeError(
                f"Kronecker takes an operator, such as GaussNewton; got {operator!r}."
            )
        check_number(damping, "damping")
        check_count(seed, "seed")
        check_count(1 if passes is None else passes, "passes", least=1)
        self._operator, self.damping, self._passes, self._seed = operator, damping, passes, seed
        super().__init__(operator.params, operator.recipe)

    def use(self, consumer: Callable[..., Any]) -> Any:
        raise InputError(
            'Kronecker has no tensors: bind it. In a graph, use preconditioner="kfac".'
        )

    def add_ops(self) -> None:
        if hasattr(self._operator, "linearised"):
            self._operator.cached(KroneckerPrograms)

    @contextlib.contextmanager
    def on(self, session: Any, feeds: Any) -> Iterator[tuple[Any, ...]]:
        with self._operator.on(session, feeds) as (operator, *rest):
            self.params, made = self._operator.params, copy.copy(self)
            made._operator = operator
            yield (made, *rest)

    def bound(self, feeds: Feeds, session: Any, team: Team) -> BoundKronecker:
        return self._fitted(Setting(feeds, session, team))

    def _fitted(self, setting: Setting) -> BoundKronecker:
        if not setting.team.is_alone:
            raise InputError(
                'Kronecker works in one process. In several, use preconditioner="kfac".'
            )
        programs = self._operator.cached(KroneckerPrograms)
        runner, rows = programs.runner(setting), programs.rows
        random, blocks, count = np.random.default_rng(self._seed), [], 0

        def passes() -> int:
            return self._passes or math.ceil(_DRAWS / count)

        def drawn(run: Any, outputs: Any) -> Any:  # What a loss bends downwards is left out.
            return (pair for pair in rows.root(run, outputs).seeds(passes(), random) if pair[0] > 0)

        factors: list[Any] = [0.0] * len(programs.sides)
        for run, weight, outputs in rows.visits(runner, "Kronecker's factors"):
            count += len(outputs[0])
            if rows.gradients.is_slow and len(outputs[0]) > MOST_SLOW_ROWS:
                raise NotByRowsError(
                    "Each row takes a backward pass over its whole batch, as with a recurrent layer "
                    "or batch statistics. Give the data in batches of about 16 rows, and at most "
                    f"{MOST_SLOW_ROWS}."
                )
            for share, seed in drawn(run, outputs) if factors else ():
                for index, factor in enumerate(run(programs.moments, *seed)):
                    factors[index] += weight * share * factor.astype(np.float64)
        vectors = {
            s: np.linalg.eigh(finite(f))[1] for s, f in zip(programs.sides, factors) if count
        }
        for span, shape, basis in programs.layers:
            blocks.append(_Block(span, shape, vectors.get(basis.left), vectors.get(basis.right)))

        values, direct = np.zeros((2, rows.params.size))
        for run, weight, outputs in rows.visits(runner, "Kronecker", programs.feed(blocks)):
            values += weight * summed(run, programs.squares, drawn(run, outputs))
            direct += weight * np.maximum(rows.direct(run)[0], 0)
        if direct.any():
            values += _turned(direct[None, programs.order], [b.squared() for b in blocks])[0]
        values *= rows.form.scale / runner.divisor
        damping = float(runner.first(programs.damping)[0]) + self.damping
        return BoundKronecker(rows.params, programs.order, blocks, values, damping)


class _Block(NamedTuple):
    """A layer's place among the eigenvalues, and the eigenvectors of its factors. None is I."""

    span: slice
    shape: tuple[int, int]
    left: Any
    right: Any

    def changed(self, function: Callable[[np.ndarray], np.ndarray]) -> _Block:
        return _Block(*self[:2], *(side if side is None else function(side) for side in self[2:]))

    def squared(self) -> _Block:
        return self.changed(np.square)


def _turned(rows: np.ndarray, blocks: Sequence[_Block]) -> np.ndarray:
    """In place."""
    for span, shape, left, right in blocks:
        part = rows[:, span].reshape(-1, shape[1])
        part = (part if right is None else part @ right).reshape(-1, *shape)
        rows[:, span] = (part if left is None else left.T @ part).reshape(len(rows), -1)
    return rows


class KroneckerPrograms:
    """The eigenvalues lie in `order`, in which each bias follows its layer's weights."""

    def __init__(self, operator: Any) -> None:
        point, dtype = operator.point(), operator.dtype
        rows = RowPrograms.of(operator, point)
        if not rows:
            raise InputTypeError(
                "Kronecker needs one GaussNewton, Fisher or EmpiricalFisher, whose outputs have a "
                'row for each example. With Keras, pass matrix="gauss_newton".'
            )
        self.rows, self._averaging = rows, Averaging(point, [term.loss for term in operator.terms])
        found = find_layers(rows.parts.leaves, rows.gradients.totals, [], _SAMPLE_ROWS)
        bases, moments = {}, {}
        for layer in found:
            sides = [tf.placeholder(dtype, [n, n]) if n <= _WIDEST else None for n in layer.shape]
            bases[tuple(layer.members)] = Basis(sides[0], sides[1], layer.bias is not None)
            (a, g), mass = layer.moments(), tf.reduce_sum(tf.square(layer.deltas))
            moments.update((s, m) for s, m in zip(sides, (a * mass, g)) if s is not None)
        self.sides, self.moments = list(moments), rows.program([*moments.values()], rows.seeds)
        self.turned = rows.gradients.turned(bases)
        self.squares = rows.program([self.turned.sum_of_squares()], rows.seeds)
        self.damping = rows.program([setting_tensor(operator.damping, dtype)])

        sizes = [leaf.shape.num_elements() for leaf in rows.parts.leaves]
        places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        for weights, bias in (members for members in bases if len(members) == 2):
            places[weights], places[bias] = np.r_[places[weights], places[bias]], places[bias][:0]
        self.order, ends = np.concatenate(places), np.cumsum([0, *map(len, places)])
        self.layers = [
            (slice(*ends[layer.weights : layer.weights + 2]), layer.shape, basis)
            for layer, basis in zip(found, bases.values())
        ]

    def runner(self, setting: Setting) -> Runner:
        feeds, session, _, frozen = setting
        programs, point = [self.moments, self.squares, *self.rows.programs], self.rows.point
        return Runner(point, feeds, session, programs, averaging=self._averaging, frozen=frozen)

    def feed(self, blocks: Sequence[_Block]) -> Feed:
        pairs = (p for (*_, basis), b in zip(self.layers, blocks) for p in zip(basis[:2], b[2:]))
        return {t: np.asarray(v, t.dtype.as_numpy_dtype) for t, v in pairs if v is not None}


class BoundKronecker(Factored):
    """`eigenvalues` are those without the `damping`. A method's `damping` takes the place of that."""

    def __init__(
        self, params: Any, order: Any, blocks: Sequence[_Block], eigenvalues: Any, damping: float
    ) -> None:
        super().__init__(np.dtype(params.dtype.as_numpy_dtype), (params.size,) * 2)
        self.params, self._order, self.eigenvalues, self.damping = (
            params,
            order,
            eigenvalues,
            damping,
        )
        self.blocks = [block.changed(lambda side: side.astype(self.dtype)) for block in blocks]

    def at(self, damping: float | None) -> BoundKronecker:
        other = copy.copy(self)
        other.damping = self.damping if damping is None else damping
        check_number(other.damping, "damping")
        return other

    def damped(self, extra: float) -> BoundKronecker:
        return self.at(self.damping + extra)

    def power_rows(self, rows: np.ndarray, exponent: float) -> np.ndarray:
        turned = _turned(np.take(rows, self._order, 1), self.blocks)
        turned *= self.powers(exponent)
        results = np.empty_like(turned)
        results[:, self._order] = _turned(turned, [b.changed(np.transpose) for b in self.blocks])
        return results

    def powers(self, exponent: float) -> np.ndarray:
        """Of the damped eigenvalues."""
        values = self.eigenvalues + self.damping
        if exponent < 0 and values.min() <= np.finfo(self.dtype).eps ** 2 * values.max():
            raise InputError("The approximation is singular. Give it a positive damping.")
        return (values**exponent).astype(self.dtype)

    def solve(self, b: Any, *, damping: float | None = None, **options: Any) -> Solution:
        """In closed form, for a vector or a matrix of columns."""
        return Factored.solve(self.at(damping), b, **options)

    def logdet(self, *, damping: float | None = None) -> float:
        self.at(damping).powers(-1)
        return float(np.log(self.eigenvalues + self.at(damping).damping).sum())

    def sample(
        self, count: int = 1, *, damping: float | None = None, seed: int | None = None
    ) -> np.ndarray:
        """Rows from the Gaussian with mean zero whose precision is this matrix."""
        check_count(count, "count", least=1)
        noise = np.random.default_rng(seed).standard_normal((count, self.shape[0]), self.dtype)
        return self.at(damping).power_rows(noise, -0.5)
