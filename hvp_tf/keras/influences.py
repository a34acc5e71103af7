"""Influence functions (Koh and Liang, 2017), with the Gauss-Newton matrix for the Hessian."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import numpy as np

from hvp_tf.curvature.by_rows import RowPrograms
from hvp_tf.curvature.kronecker import KroneckerPrograms
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_number
from hvp_tf.graph.walk import ancestors
from hvp_tf.keras.binding import ModelOperator, operator
from hvp_tf.keras.data import Given, ModelData, as_data
from hvp_tf.keras.inverted import SLOW_BATCH, Inverted, gradients
from hvp_tf.runtime.runner import Runner, Visit

# The default damping, as a share of the mean eigenvalue.
_DAMPING = 0.1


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
    training = _Rows(
        curvature, model, Given(as_data(x, y), sample_weight, class_weight, batch_size)
    )
    asked = None if queries is None else _Rows(curvature, model, Given(queries))
    inverted = Inverted(*training.setting, exact=exact)
    default = _DAMPING * inverted.kronecker.eigenvalues.mean() or 1.0
    inverted.damp(float(default if damping is None else damping), tolerance)
    if asked is None:
        each = (inverted.norms(*pair) for pair in training.slopes(inverted.common))
        return np.hstack(list(each)) * training.count

    found, push = [], training.rows.push()
    for slopes in (g for pair in asked.slopes() for g in gradients(asked.rows, *pair)):
        moves = np.array(inverted.solve(slopes) * asked.count, order="C")
        batches = [[run(push, *seeds, v)[0] for v in moves] for run, seeds in training.slopes()]
        found.append(np.hstack(batches))
    return np.vstack(found)


class _Rows:
    """A row's own loss is `count` times its share of the loss on all these data."""

    def __init__(self, curvature: ModelOperator, model: Any, given: Given) -> None:
        data = ModelData(model, given)
        if data.is_weighted:
            raise InputError(
                "influence takes batches with no weights of their own. Use sample_weight."
            )
        self._trace(curvature, data)
        if self.rows.gradients.is_slow and not given.batch_size:
            given.batch_size = SLOW_BATCH
            self._trace(curvature, data)

    def slopes(self, common: Any = None) -> Iterator[tuple[Visit, list[np.ndarray]]]:
        """Each batch, with the slopes of the loss on all the data at its outputs."""
        _, feeds, session = self.setting
        runner = Runner(self.rows.point, feeds, session, self.rows.programs)
        for run, weight, _ in self.rows.visits(runner, "influence", common):
            yield run, [each * float(weight / sum(feeds.weights)) for each in run(self._slopes)]

    def _trace(self, curvature: ModelOperator, data: ModelData) -> None:
        with curvature.on(None, data) as (made, session, feeds):
            self.setting, traced = (made, feeds, session), curvature.latest
        self.count = 1 if traced.is_sum else sum(data.rows)
        self.rows: RowPrograms = made.cached(KroneckerPrograms).rows
        self._slopes, parts = self.rows.slopes(), self.rows.parts
        direct = [each for each in parts.head.gradient()[len(parts.outputs) :] if each is not None]
        if not set(ancestors(direct)).isdisjoint(tensor.op for tensor in traced.inputs):
            raise InputError(
                "A row's loss must depend on the variables through the model's outputs alone, which "
                "an activity regulariser or add_loss does not. Return what the loss reads as an "
                "output, or use hvp_tf.Jacobian and hvp_tf.Inverse."
            )
