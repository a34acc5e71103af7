"""Levenberg and Marquardt's steps for a sum of squares."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any, Iterable, Iterator

import numpy as np
from scipy.linalg import blas, lapack

from hvp_tf import compat
from hvp_tf.autodiff.per_example import example_gradients, span
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.product import Route
from hvp_tf.eager.recipe import is_function, traced
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import check_graph
from hvp_tf.graph.scopes import Lazy, building
from hvp_tf.optimize.direction import Direction, Problem
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.step import Damped, Step
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.draws import require_repeated
from hvp_tf.runtime.feeds import Feeds, listed
from hvp_tf.runtime.holding import held
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.program import Program, build_fallbacks, products
from hvp_tf.runtime.runner import Runner
from hvp_tf.solvers.cg import dot, solve_from
from hvp_tf.solvers.solution import Solution, Status, Stopping

_NAME, _STOPPING = "LevenbergMarquardt", Stopping(100, relative=1e-2)
# The most numbers in a matrix on the host, and in a slice of J.
_MOST_NUMBERS, _SLICE_SIZE = 2**26, 2**22
# Each costs a forward pass, and together they can save over half of the steps.
_CORRECTIONS = 3
# A search multiplies the damping by 2, then by 4, by 8 and so on. If none helps, it lowers it.
_RISES, _FALLS = [2.0 ** sum(range(k)) for k in range(1, 24)], [0.01**k for k in range(1, 24)]


class LevenbergMarquardt(Damped):
    """Lowers ½‖residuals‖². Each step solves (JᵀJ + damping·I)·x = Jᵀ·residuals, and subtracts x.

    `residuals` is a tensor or a nest of them, or in eager code a function of a batch that returns
    those. Several batches add up. A step factors the smaller of JᵀJ and JJᵀ, or uses conjugate
    gradient if neither fits. Where J fits too, it corrects x for the bend of the residuals.

    `damping` is the initial value, and adapts. A step is rejected only if no damping helps.
    """

    def __init__(self, residuals: Any, params: Iterable[Any], *, damping: float = 1.0) -> None:
        def new_step(params: FlatParams, residuals: Any) -> Step:
            with building(params.graph, _NAME):
                terms = [_as_matrix(each, params) for each in tf.nest.flatten(residuals) or [[]]]
                loss = tf.add_n([tf.nn.l2_loss(tf.cast(each, params.dtype)) for each in terms])
            matrix = GaussNewton(loss, params, outputs=terms)
            problem = Problem(params, loss, matrix, None, _STOPPING)
            hooks: Any = {"recall": self._recall, "learn": self._learn, "find": _Programs.find}
            return Step(_NAME, problem, _scale, self._search, new_programs=_Programs, **hooks)

        params, self._search = as_params(params, residuals), _DampingSearch()
        is_eager = is_function(residuals, params)
        given = traced(residuals, "residual") if is_eager else residuals
        super().__init__(_NAME, new_step, params, is_eager, residuals=given, damping=damping)

    def _next_damping(self, direction: Direction, report: StepReport) -> float:
        return min(max(self._search.damping, 1e-40), 1e40) if report.accepted else self.damping


def _as_matrix(term: Any, params: FlatParams) -> tf.Tensor:
    check_graph(term, "Each residual", params.graph)
    term = tf.convert_to_tensor(term)
    if not term.dtype.is_floating:
        raise InputTypeError(f"Each residual must be floating-point, but one is {term.dtype.name}.")
    # The order does not count, and the columns before a reshape may keep the rows apart.
    is_reshaped = term.op.type == "Reshape" and not compat.gradient_override(term.op)
    if is_reshaped and term.op.inputs[0].shape[1:].is_fully_defined():
        return _as_matrix(term.op.inputs[0], params)
    return tf.reshape(term, [-1, term.shape[1:].num_elements() or 1])


def _scale(direction: Direction) -> np.ndarray | Reason:
    obstacle = direction.obstacle  # Negative curvature is rounding here, which damping mends.
    return obstacle if obstacle and obstacle != Reason.NEGATIVE_CURVATURE else direction.solution.x


class _DampingSearch:
    # For the step after an accepted one.
    damping: float

    def along(self, first: Direction, _: Any, model: _Linearised) -> tuple[StepReport, np.ndarray]:
        """As `LineSearch.along`, but each candidate comes from another damping."""
        losses: list[float] = []
        start = first.parameters
        for factors in (_RISES, _FALLS):
            fall = 0.0
            for damping in (factor * model.damping for factor in factors):
                found = first if damping == model.damping else model.direction(damping)
                x, before = found.solution.x, fall
                fall = dot(x, found.gradient + found.residual + damping * x) / 2  # As predicted.
                is_lost = 0 <= fall <= 1e-16 * first.loss or np.all(model.moved(x) == start)
                # Rises end once rounding swallows x, and falls once they promise no more.
                if (is_lost and x.any()) if factors is _RISES else not fall > 1.01 * before:
                    break
                if is_lost or not fall > 0:
                    continue
                x, loss = model.corrected(x)
                if loss < first.loss:  # Nielsen's rule, on the true fall over the predicted one.
                    ratio = min((first.loss - loss) / fall, 1.0)
                    self.damping = damping * max(1 / 3, 1 - (2 * ratio - 1) ** 3)
                    done = found.refusal(Reason.ACCEPTED, dot(found.gradient, x), len(losses))
                    return dataclasses.replace(done, accepted=True, loss_after=loss), model.moved(x)
                losses.append(loss)
        reason = Reason.NO_IMPROVEMENT if np.isfinite(losses or 0).any() else Reason.NOT_FINITE
        return first.refusal(reason, dot(first.gradient, first.solution.x), len(losses)), start


class _Programs:
    """The curvature's outputs are the residuals: matrices, each with a known number of columns."""

    def __init__(self, problem: Problem) -> None:
        matrix: Any = problem.curvature
        params, terms = problem.params, matrix.terms[0].outputs
        # One backward pass gives the gradients of all the rows of a column.
        self._column, self._widths = tf.placeholder(tf.int32, []), [int(t.shape[1]) for t in terms]
        columns = [
            tf.reduce_sum(t * tf.one_hot(self._column, n, dtype=t.dtype), 1) if n > 1 else t
            for t, n in zip(terms, self._widths)
        ]
        columns = [tf.reshape(each, [-1]) for each in columns]
        self._point = point = matrix.point(once=[problem.loss, *columns])
        self.start = Program(point, [params.flatten(point.leaves)])
        x = tf.placeholder(params.dtype, [params.size], name="candidate")
        plain = Point(params, values=terms, beside=point)  # Without the repairs of derivatives.
        self.candidate = Program(plain, plain.moved(params, x, [plain[t] for t in terms]), [x])
        self._averaging = Averaging(point, [problem.loss])
        self._height = max(_SLICE_SIZE // params.size, 1)
        late = functools.partial(Lazy, params.graph, "step", late=True)
        self._slices = late(lambda: [self._slice_of(each, may_decline=True) for each in columns])
        self._sure_slices = [late(functools.partial(self._slice_of, each)) for each in columns]
        self.gradient = late(lambda: Program(point, [point.fast_gradient(problem.loss, params)]))
        self.product = late(lambda: products(point, matrix.trace(point).tuned()))

    def build(self) -> None:
        self._slices()
        build_fallbacks(*(each() for each in self._sure_slices), self.gradient(), self.product())

    def find(self, feeds: Feeds, sample: Feeds, session: Any, team: Any, *rest: Any) -> Any:
        """As `find_direction`. Workers take conjugate gradient, which rounds alike everywhere."""
        team.meet_over(self._point.layout)
        data = self._runner(feeds, session, team)
        other = None if sample is None else self._runner(sample, session, team)
        model = _Linearised(self, data, other if team.is_alone else other or data, rest[-1])
        return model.direction(model.damping), model

    def values(self, data: Runner, parameters: np.ndarray) -> tuple[np.ndarray, float, Any]:
        """The residuals by term, column, batch and row; the loss; each term's batches' sizes."""
        found: list[list[np.ndarray]] = []

        def take(terms: list[np.ndarray], weight: float) -> None:
            found.append([np.multiply(each.T, weight**0.5, dtype=np.float64) for each in terms])

        if not data.is_idle:
            data.each(self.candidate, lambda _: [parameters], take)
        flat = np.concatenate([[], *(np.hstack(term).ravel() for term in zip(*found))])
        (loss,) = data.combined([np.array(dot(flat, flat) / 2)], [parameters], "a candidate")
        return flat, float(loss), [[each.shape[1] for each in term] for term in zip(*found)]

    def slices(self, data: Runner, counts: list[list[int]]) -> Iterator[np.ndarray]:
        """Jᵀ's columns in the order of the `values`, laid out as BLAS reads them."""
        for quick, sure, width, own in zip(self._slices(), self._sure_slices, self._widths, counts):
            for column in range(width):
                for (run, weight), count in zip(data.visits(keeps=max(own) > self._height), own):
                    run.feed[self._column] = np.array(column, np.int32)
                    for start in range(0, count, self._height):
                        (rows,) = run(quick, np.array(start, np.int32))
                        if len(rows) < min(self._height, count - start):
                            (rows,) = run(sure(), np.array(start, np.int32))
                        weighted = rows if weight == 1 else rows * weight**0.5
                        yield np.asarray(weighted.T, np.float64)

    def _slice_of(self, column: tf.Tensor, *, may_decline: bool = False) -> Program:
        first = start = tf.placeholder(tf.int32, [], name="start")
        parts, point = [], self._point
        for piece in example_gradients(column, point.layout, point, may_decline=may_decline):
            parts.append(piece.matrix(span(start, self._height, piece.count)))
            start -= piece.count
        return Program(point, [tf.concat(parts, 0)], [first])

    def _runner(self, feeds: Feeds, session: Any, team: Any) -> Runner:
        given, point = copy.copy(listed(feeds)), self._point
        if given.weights is not None and given.reduction != "sum":
            raise InputError('Squares add up. With weights, give Batches reduction="sum" too.')
        given.reduction = "sum"
        # The residuals and J's rows come from different passes, and are paired by their places.
        fixed = held(given, point.layout.graph, lasting=False, any_order=False)
        return Runner(point, fixed, session, [self.candidate], team=team, averaging=self._averaging)


class _Linearised:
    """The residuals and their Jacobian, on one step's data and draws.

    Its matrix is JᵀJ or JJᵀ, in float64, since either squares J's condition. All of it uses SciPy's
    BLAS: NumPy has another, whose idle threads would spin against that one's.
    """

    def __init__(self, programs: _Programs, data: Runner, sample: Any, memory: Any) -> None:
        self._values = functools.partial(programs.values, data)
        (self._start,), (self.damping, self._guess) = data.first(programs.start), memory
        self._residuals, self._loss, counts = self._values(self._start)
        for op in programs.candidate.doubtful[:1]:
            require_repeated([self._residuals], self._values(self._start)[:1], op)
        count, size, self._jacobian = self._residuals.size, self._start.size, np.empty(0)
        self._route = Route.DUAL if count < size else Route.NORMAL_EQUATIONS
        if sample or min(count, size) * size > _MOST_NUMBERS:
            self._route, total = Route.GAUSS_NEWTON, (sample or data).total
            self._product = functools.partial(total, programs.product(), name="a product")
            (self._gradient,) = data.total(programs.gradient(), name="the gradient")
            return
        self._jacobian = np.empty((size, count if count * size <= _MOST_NUMBERS else 0), order="F")
        self._gradient, self._matrix = np.zeros(size), np.zeros([min(count, size)] * 2, order="F")
        part = slice(0)
        for block in programs.slices(data, counts):
            part = slice(part.stop, part.stop + block.shape[1])
            self._gradient += blas.dgemv(1, block, self._residuals[part])
            if self._jacobian.size:
                self._jacobian[:, part] = block
            else:
                self._matrix = blas.dsyrk(1, block, 1, self._matrix, lower=1, overwrite_c=1)
        if self._jacobian.size:  # All at once, since each thin slice would rewrite the matrix.
            self._matrix = blas.dsyrk(1, self._jacobian, trans=count < size, lower=1)

    def direction(self, damping: float) -> Direction:
        """Its x is zero if the damping is too small to make up for rounding."""
        b, left = self._gradient, np.zeros_like(self._gradient)
        if self._route is Route.GAUSS_NEWTON:
            guess = self._guess.astype(b.dtype)
            found, left = solve_from(
                guess, lambda v: self._product(v)[0] + damping * v, b, _STOPPING, None
            )
        elif not (b.any() and np.isfinite(self._matrix.trace() + b.sum())):
            found = Solution(left, Status.NOT_FINITE if b.any() else Status.CONVERGED, 0, 0.0)
        else:  # Below the matrix's own rounding, a step could go anywhere in J's null space.
            damped, least = self._matrix.copy("F"), 1e-15 * self._matrix.diagonal()
            damped[np.diag_indices_from(damped)] += np.maximum(damping, least)
            self._lower, fails = lapack.dpotrf(damped, lower=1, clean=0, overwrite_a=1)
            status = Status.NEGATIVE_CURVATURE if fails else Status.CONVERGED
            found = Solution(left if fails else self._fit(self._residuals, b), status, 0, 0.0)
        return Direction(self._start, self._loss, 0.0, 0.0, b, found, left, self._route)

    def moved(self, x: np.ndarray) -> np.ndarray:
        return (self._start - x).astype(self._start.dtype)

    def corrected(self, x: np.ndarray) -> tuple[np.ndarray, float]:
        """The last direction's x, solved again with the bend that it meets; and the loss there."""
        (residuals, loss, _), length = self._values(self.moved(x)), dot(x, x)
        for _ in range(_CORRECTIONS):
            if self._jacobian.shape[1:] != residuals.shape:  # J is not kept, or a mask has changed.
                break
            bent = residuals + blas.dgemv(1, self._jacobian, x, trans=1)
            other = self._fit(bent, blas.dgemv(1, self._jacobian, bent))
            if not 1e-8 * length < dot(other - x, other - x) < length / 2:
                break
            residuals, lower, _ = self._values(self.moved(other))
            if not lower < loss:
                break
            x, loss = other, lower
        return x, loss

    def _fit(self, residuals: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if self._route is Route.DUAL:
            return blas.dgemv(1, self._jacobian, lapack.dpotrs(self._lower, residuals, lower=1)[0])
        return lapack.dpotrs(self._lower, gradient, lower=1)[0]
