"""A model's loss on a stage, and the batches on which that gives the loss of all the rows."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.empirical_fisher import EmpiricalFisher
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Lazy, Once
from hvp_tf.keras import batch as one
from hvp_tf.keras.batch import Batch
from hvp_tf.keras.comparing import Evaluation, feed_of
from hvp_tf.keras.data import ModelData
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.keras.outputs import network_outputs
from hvp_tf.runtime import cutting, sessions
from hvp_tf.runtime.agreement import Shake
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.eager.stage import Stage
from hvp_tf.runtime.feeds import Batches, Mapped, beside
from hvp_tf.runtime.holding import Watched
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.shares import Shares


class TracedModel:
    """It has been compared with `evaluate`. Its batches have `size` rows, or any number."""

    def __init__(
        self,
        losses: ModelLoss,
        params: FlatParams,
        data: ModelData,
        size: int | None,
        *,
        matrix: str,
        training: bool,
    ) -> None:
        self._data, self._size, self._matrix, self._training = data, size, matrix, training
        function = functools.partial(losses, training=training)
        self.stage = stage = Stage([function], _with_rows(data.form, size), [params])
        (self._loss, self._predicted), self._params = stage.results[function], stage.twins(params)
        self._evaluation = Evaluation(losses, data, stage, training=training)
        self._evaluation.require_same(self._loss, size or FEW_ROWS, 2 if stage.state else 1)
        inputs = one.members(tf.nest.flatten(stage.inputs, expand_composites=True))
        lazy = functools.partial(Lazy, stage.session.graph, "model")
        self._shares = Once(lambda: Shares(self._loss, inputs, self._params))
        self._each_row = lazy(lambda: self._shares().of_each_row())
        self._plain, self._shared = (
            lazy(self._operator),
            lazy(lambda: self._operator(self._shares())),
        )
        self._plan = Once(self._new_plan)

    def on_data(self) -> tuple[Curvature, Batches]:
        """The operator and its batches, for the variables as they are now."""
        self.stage.load()
        settings, session = self._data.given.settings, self.stage.session
        most, is_shared, keep_bytes = self._plan()
        pieces, rows = self._data.pieces(most)
        feeds = self._feeds(pieces)
        if len(rows) > 1 and self.stage.carries:
            feeds = beside(feeds, list(self.stage.carried(feeds)))
        if is_shared:
            feeds = beside(feeds, self._shares().extras(feeds, rows, session))
        weights: Any = rows
        if settings and self._is_weighted:
            pairs = zip(settings.weights or (), self._data.rows)
            weights = settings.weights and [weight for weight, count in pairs if count]
        batches = Batches(
            feeds if isinstance(feeds, list) else Watched(feeds),
            weights=weights,
            reduction=settings.reduction if settings else "mean",
            keep_bytes=settings.keep_bytes if settings else keep_bytes,
        )
        return self._shared() if is_shared else self._plain(), batches

    def some_outputs(self) -> Any:
        (batch,), _ = self._data.sample(self._size or FEW_ROWS)
        return sessions.run(self.stage.session, self._predicted, feed_of(self.stage, batch))

    @property
    def _is_weighted(self) -> bool:
        """Whether the user has said how their batches combine."""
        settings = self._data.given.settings
        if settings and settings.weights and len(settings.weights) != len(self._data.rows):
            raise InputError(f"There are {len(settings.weights)} weights, but not as many batches.")
        return bool(settings and (settings.weights or settings.reduction == "sum"))

    def _new_plan(self) -> tuple[int, bool, int]:
        """The most rows in a batch, whether the loss is `Shares`', and the bytes to keep."""
        data, usual = self._data, Batches([]).keep_bytes
        given, is_fisher = max(data.rows), self._matrix == "empirical_fisher"
        asked = self._size or min(given, data.given.batch_size or given)
        is_free = not (self._size or data.given.batch_size)
        most = cutting.most_rows(self._loss, given, data.longest) if is_free else asked
        is_theirs = self._is_weighted or self.stage.state
        if not is_fisher and (is_theirs or most == sum(data.rows)):
            return asked, False, usual
        shares = self._shares()
        if is_fisher and shares.obstacle:
            raise InputError(
                f"Because of {shares.obstacle}, the loss is not made of one loss for each row, as "
                'the empirical Fisher needs. Use matrix="gauss_newton", or give another loss=....'
            )
        has_statistics = self._training and shares.totals.has_statistics
        if is_theirs or has_statistics or shares.obstacle or not self._can_cut():
            is_exempt = is_theirs or (has_statistics and not shares.obstacle)
            if asked < sum(data.rows) and not is_exempt:
                raise InputError(self._cannot_cut(shares.obstacle))
            if is_fisher and asked > 1 and not shares.has_plain_rows:
                raise InputError(_NO_ROWS)
            return asked, is_fisher or (has_statistics and not shares.obstacle), usual
        if is_fisher and not self._keeps_rows():
            if (self._size or 1) > 1:
                raise InputError(_NO_ROWS)
            most = 1
        return most, True, usual if data.given.batch_size else cutting.KEEP_BYTES

    def _can_cut(self) -> bool:
        """Whether a few rows give the same loss in pieces as they do together."""
        shares, session, size = self._shares(), self.stage.session, self._size
        (whole,), _ = self._data.sample(2 * size if size else FEW_ROWS)
        count = one.rows_of(whole)
        if count < 2 * (size or 1):
            return True
        first = size or max(count // 3, 1)
        rows = [first, count - first]
        parts = self._feeds([one.take(whole, 0, first), one.take(whole, first, count)])
        if not size:
            return self._holds(feed_of(self.stage, whole), parts, rows, session)

        def measure(shake: Shake) -> Any:
            shaken = list(map(shake, parts))
            feeds = beside(shaken, shares.extras(shaken, rows, session))
            return np.mean([sessions.run(session, shares.loss, feed) for feed in feeds])

        try:
            return self._evaluation.other_than(measure, self._loss, count, 1) is None
        except InputError:  # The model takes no other number of rows, so there is no whole.
            return True

    def _keeps_rows(self) -> bool:
        """Whether each row has the same loss in a batch as it has alone."""
        (whole,), _ = self._data.sample(self._size or 4)
        count, shares = one.rows_of(whole), self._shares()
        if self._size or count == 1:
            return shares.has_plain_rows and bool(self._size)
        parts = self._feeds([one.take(whole, row, row + 1) for row in range(count)])
        feed, session = feed_of(self.stage, whole), self.stage.session
        is_dense = all(isinstance(part, np.ndarray) for part in one.members(whole[1:]))
        is_regular = shares.has_plain_rows and is_dense and not shares.totals.selects_rows
        return is_regular and self._holds(feed, parts, [1] * count, session, self._each_row())

    def _holds(self, *arguments: Any) -> bool:
        """`Shares.is_true_to`, at other weights and then at the present ones."""
        verdicts = []
        for nudge in (True, False):
            self.stage.load(nudge=nudge)
            verdicts.append(self._shares().is_true_to(*arguments))
        return all(verdicts)

    def _cannot_cut(self, obstacle: str | None) -> str:
        reason = f"because of {obstacle}" if obstacle else "since its rows interact"
        return (
            f"Cutting the rows into batches may change the loss, {reason}. Pass them as arrays, "
            f"with batch_size={sum(self._data.rows)}. Or, for the mean of each batch's own loss, "
            "pass hvp_tf.Batches(dataset, weights=...), with each batch's rows as its weight."
        )

    def _feeds(self, batches: Iterable[Batch]) -> Any:
        feeds = Mapped(functools.partial(feed_of, self.stage), batches)
        return list(feeds) if isinstance(batches, Sequence) else feeds

    def _operator(self, shares: Shares | None = None) -> Curvature:
        loss = shares.loss if shares else self._loss
        if self._matrix == "hessian":
            return Hessian(loss, self._params)
        if self._matrix == "empirical_fisher":
            return EmpiricalFisher(self._each_row(), self._params)
        outputs = network_outputs(self._loss, self._predicted)
        return GaussNewton(
            loss, self._params, outputs=[shares[t] if shares else t for t in outputs]
        )


_NO_ROWS = (
    "The empirical Fisher cannot tell the rows' losses apart in these batches. Sum or average each "
    'term of the loss in one op, or use matrix="gauss_newton".'
)


def _with_rows(form: Any, rows: int | None) -> Any:
    def fixed(spec: Any) -> Any:
        shape = [rows, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)(shape, spec.dtype)

    return one.each(fixed, form)
