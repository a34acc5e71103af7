"""A model's loss on a stage, and the batches on which that gives the loss of all the rows."""

from __future__ import annotations

import functools
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.empirical_fisher import EmpiricalFisher
from hvp_tf.curvature.finite_difference import FiniteDifference
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.eager.data import feed_of
from hvp_tf.eager.recipe import is_eager_value
from hvp_tf.eager.stage import Stage
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import Lazy, Once
from hvp_tf.keras import batch as one
from hvp_tf.keras.batch import Batch
from hvp_tf.keras.comparing import Evaluation
from hvp_tf.keras.data import ModelData
from hvp_tf.keras.losses import ModelLoss
from hvp_tf.keras.outputs import network_outputs
from hvp_tf.runtime import cutting, sessions
from hvp_tf.runtime.agreement import Shake
from hvp_tf.runtime.cutting import FEW_ROWS
from hvp_tf.runtime.feeds import Batches, Feed, Mapped, beside
from hvp_tf.runtime.holding import Watched
from hvp_tf.runtime.params import FlatParams
from hvp_tf.runtime.planning import CannotCutError, Cut, Planner, unequal_parts

MATRICES = ("hessian", "gauss_newton", "empirical_fisher", "finite_difference")


class Options(NamedTuple):
    loss: Any
    matrix: str
    training: bool
    damping: Any


class TracedModel:
    """It holds no data. Its batches have this `form`, and `size` rows or else any number."""

    def __init__(
        self,
        model: Any,
        options: Options,
        weights: FlatParams,
        params: FlatParams,
        form: Any,
        size: int | None,
    ) -> None:
        """The operator is the block of `params`, which are some of the trainable `weights`."""
        self._options, self._size, losses = options, size, ModelLoss(model, options.loss)

        def function(*batch: Any) -> list[Any]:
            results, damping = losses(*batch, training=options.training), options.damping
            return [*results, tf.convert_to_tensor(damping) if is_eager_value(damping) else damping]

        self.stage = stage = Stage([function], _with_rows(form, size), [weights])
        self._loss, self._predicted, self._damping = stage.results[function]
        self._weights, self._params = stage.twins(weights), stage.twins(params)
        self._evaluation = Evaluation(losses, stage, self._loss, training=options.training)
        self.inputs = inputs = one.members(tf.nest.flatten(stage.inputs, expand_composites=True))
        outputs = tf.nest.flatten(self._predicted, expand_composites=True)
        self._planner = Planner(self._loss, inputs, self._weights, stage.session, outputs)
        self._shares = self._planner.shares
        lazy = functools.partial(Lazy, stage.session.graph, "model")
        self.outputs = Once(lambda: network_outputs(self._loss, self._predicted))
        self._each_row = lazy(lambda: self._shares().of_each_row())
        self._plain = lazy(lambda: self._operator(is_shared=False))
        self._shared = lazy(lambda: self._operator(is_shared=True))

    @property
    def is_sum(self) -> bool:
        """Whether the loss grows with the number of rows."""
        return bool(max(self._shares().totals.losses[0].powers, default=0) > 0)

    def compare(self, data: ModelData) -> None:
        """Raises unless the trace gives the model's own loss, on a few of the rows."""
        self._evaluation.require_same(data, self._size or FEW_ROWS)

    def on(self, data: ModelData) -> tuple[Curvature, Batches]:
        """The operator and its batches, for the variables as they are now."""
        self.stage.load()
        settings, cut = data.given.settings, self._cut(data)
        pieces, rows = data.pieces(cut.most)
        feeds = self._feeds(pieces)
        if len(rows) > 1 and self.stage.carries:
            feeds = beside(feeds, list(self.stage.carried(feeds)))
        if cut.is_shared:
            feeds = beside(feeds, self._shares().extras(feeds, rows, self.stage.session))
        options: dict[str, Any] = {"weights": rows}
        if settings:
            options.update(reduction=settings.reduction, keep_bytes=settings.keep_bytes)
            if data.is_weighted:
                pairs = zip(settings.weights or (), data.rows)
                options["weights"] = settings.weights and [w for w, count in pairs if count]
        elif cut.is_free and not data.given.batch_size:
            options["keep_bytes"] = cutting.KEEP_BYTES
        batches = Batches(feeds if isinstance(feeds, list) else Watched(feeds), **options)
        return self._shared() if cut.is_shared else self._plain(), batches

    def some_outputs(self, data: ModelData) -> Any:
        (batch,), _ = data.sample(self._size or FEW_ROWS)
        return sessions.run(self.stage.session, self._predicted, feed_of(self.stage.inputs, batch))

    def _cut(self, data: ModelData) -> Cut:
        given, total, size = max(data.rows), sum(data.rows), self._size or data.given.batch_size
        asked = self._size or min(given, size or given)
        wanted = asked if size else cutting.most_rows(self._loss, given, data.longest)
        is_theirs = data.is_weighted or self.stage.state
        if self._options.matrix != "empirical_fisher":
            return Cut(asked) if is_theirs or wanted == total else self._plan(data, asked, wanted)
        shares = self._shares()
        if shares.obstacle:
            raise InputError(
                f"Because of {shares.obstacle}, the loss is not made of one loss for each row, as "
                'the empirical Fisher needs. Use matrix="gauss_newton", or give another loss=....'
            )
        cut = Cut(asked) if is_theirs else self._plan(data, asked, wanted)
        if not (self._keeps_rows(data) if cut.is_free else shares.has_plain_rows):
            if cut.most > 1 and (self._size or not cut.is_free):
                raise InputError(
                    "The empirical Fisher cannot tell the rows' losses apart in these batches. Sum "
                    'or average each term of the loss in one op, or use matrix="gauss_newton".'
                )
            cut = cut._replace(most=1)
        return cut._replace(is_shared=True)

    def _plan(self, data: ModelData, asked: int, wanted: int) -> Cut:
        total, can_cut = sum(data.rows), functools.partial(self._can_cut, data)
        try:
            training = self._options.training
            return self._planner.plan(total, asked, wanted, can_cut, training=training)
        except CannotCutError as reason:
            raise InputError(
                f"Cutting the rows into batches may change the loss, {reason}. Pass them as "
                f"arrays, with batch_size={total}. Or, for the mean of each batch's own loss, pass "
                "hvp_tf.Batches(dataset, weights=...), with each batch's rows as its weight."
            ) from None

    def _can_cut(self, data: ModelData) -> bool:
        """Whether a few rows give the same loss in pieces as they do together."""
        shares, session, size = self._shares(), self.stage.session, self._size
        (whole,), _ = data.sample(2 * size if size else FEW_ROWS)
        count, feed = one.rows_of(whole), functools.partial(self._feed_of_rows, whole)
        if count < 2 * (size or 1):
            return True
        if not size:
            return self._planner.agrees_in_parts(feed, unequal_parts(count))

        def measure(shake: Shake) -> Any:  # The trace cannot take the whole, but `evaluate` may.
            parts = [shake(feed(0, size)), shake(feed(size, count))]
            feeds = beside(parts, shares.extras(parts, [size, size], session))
            return np.mean([sessions.run(session, shares.loss, each) for each in feeds])

        try:
            return self._evaluation.other_than(measure, data, count, 1) is None
        except InputError:  # The model takes no other number of rows, so there is no whole.
            return True

    def _keeps_rows(self, data: ModelData) -> bool:
        """Whether each row has the same loss in a batch as it has alone."""
        (whole,), _ = data.sample(self._size or 4)
        count, shares = one.rows_of(whole), self._shares()
        if self._size or count == 1:
            return shares.has_plain_rows and bool(self._size)
        feed = functools.partial(self._feed_of_rows, whole)
        is_dense = all(isinstance(part, np.ndarray) for part in one.members(whole[1:]))
        is_regular = shares.has_plain_rows and is_dense
        return is_regular and self._planner.agrees_in_parts(feed, [1] * count, self._each_row())

    def _feed_of_rows(self, batch: Batch, start: int, stop: int) -> Feed:
        return feed_of(self.stage.inputs, one.take(batch, start, stop))

    def _feeds(self, batches: Iterable[Batch]) -> Any:
        feeds = Mapped(functools.partial(feed_of, self.stage.inputs), batches)
        return list(feeds) if isinstance(batches, Sequence) else feeds

    def _operator(self, *, is_shared: bool) -> Curvature:
        def own(tensor: tf.Tensor) -> tf.Tensor:
            return self._shares()[tensor] if is_shared else tensor

        matrix, weights, damping = self._options.matrix, self._weights, self._damping
        whole: Curvature
        if matrix == "empirical_fisher":
            whole = EmpiricalFisher(self._each_row(), weights, damping=damping)
        elif matrix == "gauss_newton":
            outputs = list(map(own, self.outputs()))
            whole = GaussNewton(own(self._loss), weights, outputs=outputs, damping=damping)
        else:
            kind = Hessian if matrix == "hessian" else FiniteDifference
            whole = kind(own(self._loss), weights, damping=damping)
        return whole.block(self._params)


def _with_rows(form: Any, rows: int | None) -> Any:
    def fixed(spec: Any) -> Any:
        shape = [rows, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)(shape, spec.dtype)

    return one.each(fixed, form)
