"""Influence functions (Koh and Liang, 2017), with the Gauss-Newton matrix for the Hessian."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Iterator

import numpy as np

from hvp_tf.curvature.by_rows import BatchRows
from hvp_tf.curvature.kronecker import fit, row_programs
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number
from hvp_tf.graph.walk import ancestors
from hvp_tf.keras.binding import ModelOperator, operator
from hvp_tf.keras.comparing import reporting_data
from hvp_tf.keras.data import Given, ModelData, as_data
from hvp_tf.keras.inverted import Inverted
from hvp_tf.keras.rows import SLOW_BATCH, check_apart, check_order
from hvp_tf.runtime.runner import Runner

# The default damping, as a share of the mean eigenvalue.
_DAMPING = 0.1
# Each of so few queries takes a forward pass. For more, it pays to form the rows' gradients.
_MOST_PUSHED = 8


@reporting_data()
def influence(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    queries: Any = None,
    exact: bool = False,
    damping: float | None = None,
    variables: Iterable[Any] | None = None,
    loss: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    batch_size: int | None = None,
    tolerance: float = 1e-4,
) -> np.ndarray:
    """How much each training row's loss would rise if the model were fitted without that row.

    With `queries`, which are data such as (x, y), entry [q, i] is the rise in query q's loss if row
    i were left out. The matrix that is inverted is `Kronecker`'s approximation, or if `exact` the
    Gauss-Newton matrix itself, solved to `tolerance`. `damping` is added to it, and is by default a
    tenth of its mean eigenvalue. The other options are those of `keras.operator` and `keras.bind`.
    """
    check_number(0 if damping is None else damping, "damping")
    check_number(tolerance, "tolerance", positive=True)
    curvature = operator(model, loss=loss, matrix="gauss_newton", variables=variables)
    given = Given(as_data(x, y), sample_weight, class_weight, batch_size)
    training = _Data(curvature, model, given)
    asked = None if queries is None else _Data(curvature, model, Given(queries))
    kronecker = fit(training.programs, training.batches, training.runner)
    damping = (_DAMPING * kronecker.eigenvalues.mean() or 1.0) if damping is None else damping
    inverted = Inverted(kronecker, training.bind() if exact else None, float(damping), tolerance)
    if asked is None:
        return np.hstack([inverted.norms(*pair) for pair in training.slopes()]) * training.count
    slopes = (each for rows, seeds in asked.slopes() for each in rows.gradients(seeds))
    return np.vstack([training.products(inverted.solve(each) * asked.count) for each in slopes])


class _Data:
    """A row's own loss is `count` times its share of the loss on all these data."""

    def __init__(self, curvature: ModelOperator, model: Any, given: Given) -> None:
        data = ModelData(model, given)
        if data.is_weighted:
            raise InputError("influence takes no weights for whole batches. Use sample_weight.")
        check_order(given)
        self._trace(curvature, data)
        if self.programs.is_slow and not given.batch_size:
            given.batch_size = SLOW_BATCH
            self._trace(curvature, data)

    def slopes(self) -> Iterator[tuple[BatchRows, list[np.ndarray]]]:
        """Each batch, with the slopes of the loss on all the data at its outputs."""
        for rows in self.batches("influence"):
            yield rows, [each * (rows.weight / self._total) for each in rows.run(self._slopes)]

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """Of each vector with each row's gradient."""
        push, found = self.programs.push, []
        for rows, seeds in self.slopes():
            if len(vectors) > _MOST_PUSHED:
                found += [vectors @ each.T for each in rows.gradients(seeds)]
            else:
                found.append([rows.run(push(), *seeds, np.array(v))[0] for v in vectors])
        return np.hstack(found)

    def _trace(self, curvature: ModelOperator, data: ModelData) -> None:
        with curvature.on(None, data) as (made, session, feeds):
            self.bind, traced = functools.partial(made.bind, feeds, session), curvature.latest
        check_apart(traced.stage, traced.outputs(), data)
        self.programs = programs = row_programs(made)
        self._total = sum(data.rows)
        self.count = 1 if traced.is_sum else self._total
        self.runner = Runner(programs.point, feeds, session, programs.programs)
        self.batches, self._slopes = programs.batches(self.runner), programs.slopes()
        slopes = programs.parts.head.gradient()[len(programs.seeds) :]
        direct = ancestors([each for each in slopes if each is not None])
        if not set(direct).isdisjoint(tensor.op for tensor in traced.inputs):
            raise InputError(
                "A row's loss must depend on the variables through the model's outputs alone, "
                "which an activity regulariser or add_loss does not. Return what the loss reads as "
                "an output, or use hvp_tf.Jacobian and hvp_tf.Inverse."
            )
