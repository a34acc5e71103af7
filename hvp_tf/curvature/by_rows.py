"""A matrix Jᵀ·H·J as a sum over the rows of g·gᵀ, where g = Jᵀ·s and H = Σ s·sᵀ.

One backward pass from a seed s gives g for all the rows, as factors. Their squares add up to the
matrix's diagonal, in any basis.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.backprop import Parts, join, or_zeros
from hvp_tf.autodiff.factors import Weights
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.per_example import SomeRowGradients
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.compile.tuning.rewrite import can_rewrite
from hvp_tf.compile.tuning.tiles import Tiling
from hvp_tf.curvature.roots import MOST_FACTORED, Root, any_numbers, is_close, root_of
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Lazy
from hvp_tf.graph.walk import ancestors, descendants, key
from hvp_tf.rules.blocks import Blocks
from hvp_tf.rules.ops.pooling import can_keep_winners
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.runner import Runner, Visit
from hvp_tf.solvers.layer_rows import Basis, LayerRows
from hvp_tf.solvers.layers import layers_among
from hvp_tf.waiting import progress

Arrays = Sequence[np.ndarray]

# So many estimates give a steady error.
_SAMPLES = 20
# Where some variables take a loop over the rows: of its passes, and its turns for each product.
_MOST_LOOPED, _MOST_TURNS = 16, 32
# Of a batch's outputs, or of their Hessians. The host holds about ten arrays of that size.
_MOST_NUMBERS = 2**24
# Of the gradients that are formed at once.
_SLICE_BYTES = 2**26


class Linearised(NamedTuple):
    """The matrix is `scale` times Jᵀ·H·J, in runs that pass the test which `is_exact` builds."""

    parts: NetworkAndHead
    is_exact: Callable[[], tf.Tensor] | None = None
    scale: float = 1.0
    # If not, only the diagonals are equal.
    is_whole: bool = True


class NotByRowsError(InputError):
    """The matrix is no sum over the rows that we can take apart."""


class RowPrograms:
    """Vectors lie in `order` here: each layer's weights and bias, and then the other variables."""

    @staticmethod
    def of(operator: Any, point: Point) -> RowPrograms | None:
        form = operator.linearised(point)
        outputs = form.parts.outputs if form else ()
        has_rows = outputs and all(z.shape.rank and z.dtype.is_floating for z in outputs)
        return RowPrograms(operator, point, form) if has_rows else None

    def __init__(self, operator: Any, point: Point, form: Linearised) -> None:
        self.point, self.form, self.parts = point, form, form.parts
        self.params, self.rounding = operator.params, point.rounding(form.parts.loss)
        self.dtype = self.params.dtype.as_numpy_dtype
        self.late = functools.partial(Lazy, self.params.graph, "rows", late=True)
        outputs, term = form.parts.outputs, operator.terms[0]
        zeros = self._like_seeds([None] * len(outputs))
        self.seeds = [tf.placeholder_with_default(t, z.shape) for t, z in zip(zeros, outputs)]
        point.frozen_copies.update((key(seed), seed) for seed in self.seeds)  # No value is read.
        # A run that fetches what it feeds takes a slower way.
        self._moves = [tf.cast(tf.identity(s), z.dtype) for s, z in zip(self.seeds, outputs)]
        holds, gate = self._add_network(), tf.ones([], self.params.dtype)
        for tensor in term.outputs or [term.loss]:
            gate = point.vouched_slope(gate, tensor, self.params)
        gate = point.vouched_slope(gate, term.loss, self.params, self.parts.multiply)
        self.forward = self.program([gate, holds, *outputs, *tf.nest.flatten(self.fixed)])
        self.counts = self.program([tf.shape(z)[0] for z in outputs]) if outputs[1:] else None
        self._add_head()
        # Whatever runs these must pin their draws.
        self.programs = [self.forward, self.head, *filter(None, [self.direct])]

    def program(self, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor] = ()) -> Program:
        return Program(self.point, outputs, inputs, frozen=True)

    def batches(self, runner: Runner, look: Any = None) -> Callable[[str], Iterator[BatchRows]]:
        """From a task's name, to each batch that has rows. A lone one is kept for the next task.

        `look` is called on each in the first task.
        """
        kept: list[BatchRows] = []

        def each(task: str) -> Iterator[BatchRows]:
            nonlocal look
            first, look = look, None
            with progress(task, None, " rows") as bar:
                for rows in kept or (
                    BatchRows(self, *visit) for visit in runner.visits(self.deltas)
                ):
                    kept[:] = [rows] if runner.is_single else []
                    if rows.count:
                        if first:
                            first(rows)
                        yield rows
                        bar.update(rows.count)
                    elif rows.weight and self.direct:  # Its share of a penalty would be lost.
                        raise NotByRowsError("A batch has no outputs. Leave it out of the data.")

        return each

    def diagonals(self, runner: Runner, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        """A list of the exact one, or else independent estimates. None if products serve better."""
        if self._is_mixed or self.is_slow or self.rounding > 1e-6:
            return None
        samples, is_drawn, batches = min(passes, _SAMPLES), False, self.batches(runner)

        def estimate() -> np.ndarray:
            nonlocal is_drawn
            total = np.zeros(self.params.size)
            for rows in batches("diagonal"):
                size, (direct, is_all) = sum(z.size for z in rows.outputs), rows.direct()
                width, loops = size // rows.count, self._others and self._others.entry
                is_long = loops and (width > _MOST_LOOPED or size > _MOST_TURNS * passes)
                is_exact = is_all and (not self._is_exact or rows.run(self._is_exact())[0])
                if is_long or not is_exact or size > _MOST_NUMBERS:
                    raise NotByRowsError
                is_drawn |= width > passes
                root = rows.root(min(passes, MOST_FACTORED, _MOST_NUMBERS // size))
                seeds = root.seeds(passes // samples if width > passes else passes, random)
                total += rows.weight * (direct + rows.squares(seeds))
            return total[self.places] * (self.form.scale / runner.divisor)

        try:
            first = estimate()
        except NotByRowsError:
            return None
        others = (estimate() for _ in range(samples - 1))
        return itertools.chain([first], others) if is_drawn else [first]

    def _add_network(self) -> tf.Tensor:
        """Returns whether a run's sizes keep the rows apart."""
        leaves, count = self.parts.leaves, tf.shape(self.parts.outputs[0])[0]
        vector, dtype = self._by_row(self.parts.outputs), self.params.dtype
        blocks = Blocks(vector, leaves)
        weights = Weights(vector, leaves, blocks.entries, blocks.weights)
        self.layers = layers_among(leaves, weights.backward(self.parts.outputs, self._moves))
        members = [index for layer in self.layers for index in layer.members]
        others = [index for index in range(len(leaves)) if index not in members]
        self._others = SomeRowGradients(vector, weights, others, count) if others else None
        self.is_slow = bool(self._others and self._others.is_slow)
        sizes = [leaf.shape.num_elements() for leaf in leaves]
        spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        self.order = np.concatenate([spans[index] for index in members + others])
        self.places = np.argsort(self.order, kind="stable")  # Of each parameter, in that order.

        # Each layer's left sides and right ones. Transposed weights have their deltas on the left.
        sides = [[list(side) for side in zip(*e.terms)][:2] for e in self.layers]
        after = descendants([seed.op for seed in self.seeds], ancestors(tf.nest.flatten(sides)))
        moves = [not after.isdisjoint(tensor.op for tensor in lefts) for lefts, _ in sides]
        self.fixed: Any = [([] if m else lefts, []) for m, (lefts, _) in zip(moves, sides)]
        self.moving = [(lefts if m else [], rights) for m, (lefts, rights) in zip(moves, sides)]
        deltas = tf.nest.flatten(self.moving)
        self.deltas = self._backward_program(deltas)

        def beside_deltas(method: str, *given: Any) -> Program:
            inputs = [tf.placeholder(*given)] if given else []
            result = getattr(self._others, method)(*inputs)
            return self._backward_program([*deltas, result], inputs)

        def lazily(*arguments: Any) -> Any:
            return others and self.late(functools.partial(beside_deltas, *arguments))

        self.squares, self.matrix = lazily("sum_of_squares"), lazily("between", tf.int32, [2])
        self.norms = lazily("norms", dtype, [sum(sizes[index] for index in others)])
        self.push = self.late(self._add_push)
        return blocks.holds(count)

    def _backward_program(self, results: list[tf.Tensor], inputs: Any = ()) -> Program:
        """A max pool keeps its winners, and so needs neither its images nor a search each time."""
        probes = [*self.seeds, *inputs]
        if any(map(can_keep_winners, ancestors(results))) and can_rewrite(results, probes):
            results = results if compat.has_gpu() else Tiling(results, probes, cuts=False).run()
        return self.program(results, probes)

    def _add_head(self) -> None:
        head, outputs, leaves = self.parts.head, self.parts.outputs, self.parts.leaves
        bends = head.product([*self._moves, *[None] * len(leaves)])
        self.head = self.program(self._like_seeds(bends), self.seeds)
        mixed = [leaf for leaf, bend in zip(leaves, bends[len(outputs) :]) if bend is not None]
        self._is_mixed = bool(mixed and differentiable_path(mixed, outputs))
        self.slopes = self.late(lambda: self.program(self._like_seeds(head.gradient())))
        is_exact = self.form.is_exact
        self._is_exact = is_exact and self.late(lambda: self.program([is_exact()]))
        # The loss may also read the parameters themselves, as weight decay does.
        self.direct = None
        if any(each is not None for each in head.gradient()[len(outputs) :]):
            v = tf.placeholder(self.params.dtype, [self.params.size])
            bends = head.product([*[None] * len(outputs), *self.params.unflatten(v)])
            self.direct = self.program([join(self.params, bends[len(outputs) :])], [v])

    def _add_push(self) -> Program:
        """From the seeds and a vector, to its product with each row's gradient."""
        v, parts = tf.placeholder(self.params.dtype, [self.params.size]), self.parts
        moves = push_forward(parts.outputs, parts.leaves, self.params.unflatten(v))
        return self.program([self._by_row(moves)], [*self.seeds, v])

    def _by_row(self, tensors: Parts) -> tf.Tensor:
        """Σ seed·tensor in each row."""
        pairs = zip(self._like_seeds(tensors), self.seeds)
        return tf.add_n([tf.reduce_sum(t * s, list(range(1, s.shape.rank))) for t, s in pairs])

    def _like_seeds(self, tensors: Parts) -> list[tf.Tensor]:
        return [tf.cast(t, self.params.dtype) for t in or_zeros(tensors, self.parts.outputs)]


class BatchRows:
    """One batch, after its forward pass. A row's gradient is that of Σ seed·output there."""

    def __init__(self, programs: RowPrograms, run: Visit, weight: float) -> None:
        self._programs, self.run, self.weight = programs, run, weight
        if programs.counts and len(set(run(programs.counts))) > 1:
            raise NotByRowsError(
                "Each output must have the batch's rows first. Leave out of `outputs` what does "
                "not read the data."
            )
        gate, holds, *found = run(programs.forward)
        outputs = found[: len(programs.seeds)]
        self.count = len(outputs[0]) if any(z.size for z in outputs) else 0
        self.outputs = [np.asarray(z, programs.dtype) for z in outputs]
        if np.isnan(gate) or any(np.isnan(z).any() for z in self.outputs):
            raise NotByRowsError("An output is NaN. Look at the data and the variables.")
        if self.count and not holds:
            raise NotByRowsError(
                "The layers' rows do not follow those of the outputs. Give outputs that have one "
                "row for each example, before any reshape."
            )
        run.feed.update(zip(programs.parts.outputs, outputs))
        self.layers = [LayerRows(layer, self.count, programs.dtype) for layer in programs.layers]
        self._hand_out(programs.fixed, found[len(outputs) :])
        self._root: Root | None = None

    def backward(self, seeds: Arrays, others: Any = None, *inputs: Any) -> Any:
        """Gives the layers their deltas. Returns what the program `others` makes of the rest."""
        found = (
            self.run(others(), *seeds, *inputs)
            if others
            else self.run(self._programs.deltas, *seeds)
        )
        self._hand_out(self._programs.moving, found)
        return found[-1] if others else None

    def squares(self, seeds: Iterable[tuple[float, Arrays]]) -> np.ndarray:
        """Σ weight·gradient², over the rows and the seeds."""
        totals: list[Any] = [0.0] * (len(self.layers) + 1)
        for weight, seed in seeds:
            rest = self.backward(seed, self._programs.squares)
            found = [
                *(layer.squares() for layer in self.layers),
                np.zeros(0) if rest is None else rest,
            ]
            for index, each in enumerate(found):
                totals[index] += each if weight == 1 else weight * each
        parts = [own.total(total).ravel() for own, total in zip(self.layers, totals)]
        return finite(np.concatenate([*parts, totals[-1]]))

    def norms(self, seeds: Arrays, scales: Arrays) -> np.ndarray:
        """Each row's Σ scale·gradient². There is a scale for each layer, and one for the rest."""
        rest = self.backward(seeds, self._programs.norms, scales[-1])
        each = (layer.norms(scale) for layer, scale in zip(self.layers, scales))
        return finite(sum(each, 0 if rest is None else rest))

    def gradients(self, seeds: Arrays) -> Iterator[np.ndarray]:
        """Those of a few rows at a time, laid out as the parameters."""
        programs = self._programs
        step = max(_SLICE_BYTES // (4 * programs.params.size), 1)
        with progress("gradients", self.count, " rows") as bar:
            for span in (np.array([i, i + step], np.int32) for i in range(0, self.count, step)):
                if programs.matrix or not span[0]:
                    rest = self.backward(seeds, programs.matrix, span)
                parts = [layer.gradients(slice(*span), Basis()) for layer in self.layers]
                parts = [each.reshape(len(each), -1) for each in (*parts, rest) if each is not None]
                yield finite(np.take(np.hstack(parts), programs.places, 1))
                bar.update(len(parts[0]))

    def direct(self) -> tuple[np.ndarray, bool]:
        """The diagonal of the curvature that bypasses the outputs, and whether that is all of it.

        If it is not, each variable gets an estimate of its mean.
        """
        programs, params = self._programs, self._programs.params
        if not programs.direct:
            return np.zeros(1), True
        random = np.random.RandomState(0)
        probe = any_numbers([params.size], programs.dtype)
        (diagonal,), (bent,) = (self.run(programs.direct, v) for v in (np.ones_like(probe), probe))
        is_all = is_close(diagonal * probe, finite(bent), programs.rounding)
        if not is_all:
            signs = (random.choice([-1.0, 1.0], len(probe)) for _ in range(_SAMPLES))
            total = sum(v * self.run(programs.direct, v.astype(programs.dtype))[0] for v in signs)
            means = [0 * s + s.sum() / max(s.size, 1) for s in params.unflatten(total / _SAMPLES)]
            diagonal = params.flatten(means)
        return diagonal[programs.order], is_all

    def root(self, widest: int = MOST_FACTORED) -> Root:
        def multiply(moves: Arrays) -> list[np.ndarray]:
            return [finite(each) for each in self.run(self._programs.head, *moves)]

        self._root = found = self._root or root_of(
            self.outputs, multiply, self._programs.rounding, widest
        )
        if not found:
            raise NotByRowsError(
                "The loss must add up one term for each row of the outputs. With more than "
                f"{MOST_FACTORED} outputs in a row, that term must be a cross entropy of logits, "
                "or a sum over the outputs. For other losses, use Inverse."
            )
        return found

    def _hand_out(self, sides: Any, arrays: Arrays) -> None:
        each = iter(arrays)
        for layer, pair in zip(self.layers if self.count else (), sides):
            lefts, rights = ([next(each) for _ in side] for side in pair)
            if lefts or rights:
                layer.take(lefts, rights)


def finite(values: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotByRowsError("The curvature is not finite. hvp_tf.check tells where.")
    return values
