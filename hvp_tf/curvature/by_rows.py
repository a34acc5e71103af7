"""A matrix Jᵀ·H·J as a sum over the rows of g·gᵀ, where g = Jᵀ·s and H = Σ s·sᵀ.

One backward pass from a seed s gives g for all the rows, as factors. Their squares add up to the
diagonal, in any basis.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from hvp_tf.autodiff.backprop import Parts, join, or_zeros
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.per_example import PlainRowGradients
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.curvature.roots import MOST_FACTORED, Root, is_close, powers_of_two, root_of
from hvp_tf.errors import HvpError, InputError
from hvp_tf.graph.scopes import Lazy
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.runtime.feeds import Feed
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.runner import Runner, Visit
from hvp_tf.waiting import progress

# So many estimates give a steady error.
_SAMPLES = 20
# Of the passes, where some variables take a loop over the rows in each.
_MOST_LOOPED = 16


class Linearised(NamedTuple):
    """The matrix is `scale` times Jᵀ·H·J, in runs that pass the test which `is_exact` builds."""

    parts: NetworkAndHead
    is_exact: Callable[[], tf.Tensor] | None = None
    scale: float = 1.0


class NotByRowsError(InputError):
    """The matrix is no sum over the rows that we can take apart."""


class RowPrograms:
    @staticmethod
    def of(operator: Any, point: Point) -> RowPrograms | None:
        form = operator.linearised(point)
        has_rows = form and form.parts.outputs and all(z.shape.rank for z in form.parts.outputs)
        return RowPrograms(operator, point, form) if has_rows else None

    def __init__(self, operator: Any, point: Point, form: Linearised) -> None:
        self.point, self.form, self.parts = point, form, form.parts
        self.params, outputs, leaves = operator.params, form.parts.outputs, form.parts.leaves
        dtype, term, head = self.params.dtype, operator.terms[0], form.parts.head
        self.rounding = point.rounding(form.parts.loss)
        self.late = functools.partial(Lazy, self.params.graph, "rows", late=True)
        zeros = self._like_seeds([None] * len(outputs))
        self.seeds = [tf.placeholder_with_default(t, z.shape) for t, z in zip(zeros, outputs)]
        self.gradients = PlainRowGradients(self._by_row(outputs), leaves, tf.shape(outputs[0])[0])
        gate = tf.ones([], dtype)
        for tensor in term.outputs or [term.loss]:
            gate = point.vouched_slope(gate, tensor, self.params)
        self._outputs = self.program([gate, self.gradients.holds, *outputs])
        self._counts = self.program([tf.shape(z)[0] for z in outputs]) if outputs[1:] else None

        moves = [tf.cast(s, z.dtype) for s, z in zip(self.seeds, outputs)]
        bends = head.product([*moves, *[None] * len(leaves)])
        self.head = self.program(self._like_seeds(bends), self.seeds)
        mixed = [leaf for leaf, bend in zip(leaves, bends[len(outputs) :]) if bend is not None]
        self._is_mixed = bool(differentiable_path(mixed, outputs))
        # The loss may also read the parameters themselves, as weight decay does.
        v = tf.placeholder(dtype, [self.params.size])
        direct = head.product([*[None] * len(outputs), *self.params.unflatten(v)])[len(outputs) :]
        has_direct = any(each is not None for each in direct)
        self._direct = self.program([join(self.params, direct)], [v]) if has_direct else None
        # Whatever runs these must pin their draws.
        self.programs = [self._outputs, self.head, *filter(None, [self._direct])]
        self._squares = self.late(
            lambda: self.program([self.gradients.sum_of_squares()], self.seeds)
        )
        self.slopes = self.late(lambda: self.program(self._like_seeds(head.gradient())))
        self.matrix, self.push = self.late(self._add_matrix), self.late(self._add_push)
        self._is_exact = form.is_exact and self.late(lambda: self.program([form.is_exact()]))

    def program(self, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor] = ()) -> Program:
        return Program(self.point, outputs, inputs, frozen=True)

    def _add_matrix(self) -> Program:
        """From the seeds and a span of rows, to their gradients."""
        span = tf.placeholder(tf.int32, [2])
        return self.program([self.gradients.matrix(slice(span[0], span[1]))], [*self.seeds, span])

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

    def visits(
        self, runner: Runner, task: str, common: Feed | None = None
    ) -> Iterator[tuple[Visit, float, list[np.ndarray]]]:
        """Each batch that has rows, with its weight and its outputs."""
        with progress(task, None, " rows") as bar:
            for run, weight in runner.visits(common):
                if self._counts and len(set(run(self._counts))) > 1:
                    raise NotByRowsError(
                        "Each output must have the batch's rows first. Leave out of `outputs` what "
                        "does not read the data."
                    )
                gate, holds, *outputs = run(self._outputs)
                if np.isnan(gate) or any(np.isnan(z).any() for z in outputs):
                    raise HvpError("An output is NaN. Look at the data and the variables.")
                if not len(outputs[0]):
                    continue
                if not holds:
                    raise NotByRowsError(
                        "The layers' rows do not follow those of the outputs. Give outputs that "
                        "have one row for each example, before any reshape."
                    )
                run.feed.update(zip(self.parts.outputs, outputs))
                yield (
                    run,
                    weight,
                    [np.asarray(z, self.params.dtype.as_numpy_dtype) for z in outputs],
                )
                bar.update(len(outputs[0]))

    def root(self, run: Visit, outputs: list[np.ndarray]) -> Root:
        def multiply(moves: list[np.ndarray]) -> list[np.ndarray]:
            return [finite(each) for each in run(self.head, *moves)]

        found = root_of(outputs, multiply, self.rounding)
        if not found:
            raise NotByRowsError(
                "The loss must add up one term for each row of the outputs. With more than "
                f"{MOST_FACTORED} outputs in a row, that term must be a cross entropy of logits, or "
                "a sum over the outputs. For other losses, use Inverse."
            )
        return found

    def direct(self, run: Visit) -> tuple[np.ndarray, bool]:
        """The diagonal of the curvature that bypasses the outputs, and whether that is all of it.

        If it is not, each variable gets an estimate of its mean.
        """
        size, dtype = self.params.size, self.params.dtype.as_numpy_dtype
        if not self._direct:
            return np.zeros(size), True
        probe = powers_of_two([size], np.random.RandomState(0)).astype(dtype)
        (diagonal,), (bent,) = (run(self._direct, v) for v in (np.ones(size, dtype), probe))
        if is_close(diagonal * probe, finite(bent), self.rounding):
            return diagonal, True
        means = (s.sum() / max(s.size, 1) + 0 * s for s in self.params.unflatten(bent * probe))
        return self.params.flatten(list(means)) / np.mean(probe**2), False

    def diagonals(self, runner: Runner, passes: int, random: Any) -> Iterable[np.ndarray] | None:
        """One that is exact, or else independent estimates. None where products serve better."""
        if self._is_mixed or self.gradients.is_slow or self.rounding > 1e-6:
            return None
        samples, is_drawn = min(passes, _SAMPLES), False

        def estimate() -> np.ndarray:
            nonlocal is_drawn
            total = np.zeros(self.params.size)
            for run, weight, outputs in self.visits(runner, "diagonal"):
                (direct, is_all), root = self.direct(run), self.root(run, outputs)
                is_long = self.gradients.entry and root.width > _MOST_LOOPED
                if is_long or not is_all or (self._is_exact and not run(self._is_exact())[0]):
                    raise NotByRowsError
                is_drawn |= root.width > passes
                seeds = root.seeds(passes // samples if root.width > passes else passes, random)
                total += weight * (direct + summed(run, self._squares(), seeds))
            return total * (self.form.scale / runner.divisor)

        try:
            first = estimate()
        except NotByRowsError:
            return None
        return itertools.chain([first], (estimate() for _ in range((samples - 1) * is_drawn)))


def summed(run: Visit, program: Program, seeds: Iterable[tuple[float, Any]]) -> Any:
    """Σ weight·result, over the seeds."""
    total: Any = 0.0
    for weight, seed in seeds:
        (result,) = run(program, *seed)
        total += result if weight == 1 else weight * result
    return finite(total)


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise HvpError("The curvature is not finite. hvp_tf.check(operator, feeds) tells where.")
    return values
