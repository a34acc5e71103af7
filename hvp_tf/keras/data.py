"""The data that `model.evaluate` takes, as the model sees them."""

from __future__ import annotations

import importlib
import itertools
import sys
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.eager.data import Limit, arrays_of, common_form
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.graph.settings import check_count
from hvp_tf.keras import batch as one
from hvp_tf.keras.batch import Batch
from hvp_tf.keras.models import has_own_evaluate, keras_of, passed_on
from hvp_tf.runtime.feeds import CHANGED, Batches, Mapped
from hvp_tf.runtime.holding import private
from hvp_tf.runtime.planning import some_places

_WHOLE_BATCHES = (
    "The data come in whole batches, so leave out y, sample_weight and batch_size. Each batch is a "
    "tuple (x, y) or (x, y, sample_weight)."
)


def as_data(x: Any, y: Any) -> Any:
    """`evaluate`'s arguments, as eager code gives data."""
    if not _gives_batches(x):
        return x, y
    if y is not None:
        raise InputError(_WHOLE_BATCHES)
    return x


class Given:
    """The user's arguments, as far as they can be tested without the model."""

    def __init__(
        self,
        data: Any,
        sample_weight: Any = None,
        class_weight: Any = None,
        batch_size: int | None = None,
    ) -> None:
        self.class_weight, self.batch_size = class_weight, batch_size
        self.settings = data if isinstance(data, Batches) else None
        self.source = data.feeds if self.settings else data
        self.arrays: Any = None
        if batch_size is not None:
            check_count(batch_size, "batch_size", least=1)
        if isinstance(data, list) or _gives_batches(data):
            if not (sample_weight is None and batch_size is None):
                raise InputError(_WHOLE_BATCHES)
            return
        x, y, weights = one.parts_of(data)
        if not (weights is None or sample_weight is None):
            raise InputError("The data hold sample weights already. Leave out sample_weight.")
        weights = sample_weight if weights is None else weights
        self.arrays = one.each(_adaptable, one.nested((x, y, weights)))
        if not one.rows_of(self.arrays):
            raise InputError("x, y and sample_weight have no rows. They need at least one.")


class ModelData:
    """`batches` are read once and kept, unless they come in a `Batches`. Arrays are one batch."""

    def __init__(self, model: Any, given: Given) -> None:
        self.model, self.given = model, given
        source = given.source if given.arrays is None else [given.arrays]
        source = _Loader(source) if hasattr(source, "on_epoch_end") else source
        keeps = not given.settings or isinstance(source, Sequence)
        limit = Limit(source, keeps=keeps)
        # Its `evaluate` may preprocess the data, as KerasHub's do.
        self._has_own = has_own_evaluate(model)
        self._is_dataset = hasattr(source, "element_spec")
        self._source = self._own({"x": source}) if self._has_own and self._is_dataset else source
        # The first two, as the user gave them and as the model sees them.
        self._first: list[tuple[Any, Batch]] = []
        self.rows: list[int] = []
        self.longest, kept, forms = 1, [], []
        for element in self._source:
            batch = self._read(element)
            limit.add(arrays_of(batch))
            self.rows.append(one.rows_of(batch))
            forms.append(one.form_of(batch))
            kept += [batch] if keeps else []
            if self.rows[-1] and len(self._first) < 2:
                is_same = given.arrays is None and not self._has_own
                self._first.append((batch if is_same else element, batch))
            self.longest = max(self.longest, _longest(batch))
        if not any(self.rows):
            raise InputError("The batches are empty: there is not one row.")
        if self._source is not source:
            elements = (one.as_batch(each) for each in source)
            firsts = itertools.islice(filter(one.rows_of, elements), 2)
            self._first = [(element, batch) for element, (_, batch) in zip(firsts, self._first)]
        self.form = common_form(forms)
        self.batches: Iterable[Batch] = kept or Mapped(self._read, self._source)
        weights = given.settings and given.settings.weights
        if weights and len(weights) != len(self.rows):
            raise InputError(f"There are {len(weights)} weights, but not as many batches.")
        # Whether the user has said how their batches combine.
        self.is_weighted = bool(weights or (given.settings and given.settings.reduction == "sum"))

    def pieces(self, most: int) -> tuple[Iterable[Batch], list[int]]:
        """The batches cut to at `most` so many rows, and the rows of each piece."""
        pieces = _Pieces(self.batches, self.rows, most)
        sizes = [min(most, rows - start) for rows in self.rows for start in range(0, rows, most)]
        return list(pieces) if isinstance(self.batches, list) else pieces, sizes

    def sample(self, rows: int, count: int = 1) -> tuple[list[Batch], dict[str, Any]]:
        """Up to `count` batches of up to so many `rows`, and `evaluate`'s arguments for them."""
        spans = [
            (pair, np.arange(start, min(start + rows, one.rows_of(pair[1]))))
            for pair in self._first
            for start in range(0, min(one.rows_of(pair[1]), count * rows), rows)
        ][:count]
        pair, places = spans[0]
        if count == 1:
            spans = [(pair, some_places(one.rows_of(pair[1]), len(places)))]
        given = [one.take_at(_as_given(self.given, pair[0]), places) for pair, places in spans]
        batches = [one.take_at(pair[1], places) for pair, places in spans]
        if self._has_own and self._is_dataset:  # It may have been shuffled since.
            batches = list(map(self._read, self._own({"x": dataset_of(given)})))
        if self.given.class_weight is not None:
            given = [(x, y, batch[2]) for (x, y, _), batch in zip(given, batches)]
        if self.given.arrays is None:
            return batches, {"x": dataset_of(given)}
        x, y, weights = one.take_at(self.given.arrays, np.hstack([places for _, places in spans]))
        if self.given.class_weight is not None:
            weights = np.concatenate([batch[2] for batch in batches])
        return batches, {"x": x, "y": y, "sample_weight": weights, "batch_size": rows}

    def is_prepared_at_random(self) -> bool:
        if not self._has_own:
            return False
        arguments = self.sample(4)[1]
        first, second = (arrays_of(one.as_batch(next(iter(self._own(arguments))))) for _ in "ab")
        return not all(map(np.array_equal, first, second))

    def _read(self, element: Any) -> Batch:
        try:
            is_arrays = self.given.arrays is not None
            if self._has_own and is_arrays:
                names = dict(zip(("x", "y", "sample_weight"), element))
                (element,) = self._own({**names, "batch_size": one.rows_of(element)})
            elif self._has_own and not self._is_dataset:
                (element,) = self._own({"x": dataset_of([one.as_batch(element)])})
            elif is_arrays:
                element = _adapted(self.model, element)
            batch = one.as_batch(element)
            if self.given.class_weight is None:
                return batch
            return one.as_batch(_weighted(self.model, batch, self.given.class_weight))
        except HvpError:
            raise
        except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
            raise InputError(f"Keras cannot use these data: {cause(error)}.") from error

    def _own(self, arguments: dict[str, Any]) -> Iterable[Any]:
        """The batches that the model's own `evaluate` hands to Keras's."""
        passed = passed_on(self.model, arguments)
        x, steps = passed["x"], passed.get("steps")
        if not _gives_batches(x):
            arrays = one.nested((x, passed.get("y"), passed.get("sample_weight")))
            return [_adapted(self.model, arrays)]
        return x if steps is None else list(itertools.islice(x, steps))


class _Loader:
    """A PyDataset, or a Sequence of tf-keras, read one batch at a time."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._count = loader.num_batches if hasattr(loader, "num_batches") else len(loader)
        if self._count is None:
            raise InputError("The PyDataset has no end. Give it a num_batches.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return map(self._loader.__getitem__, range(self._count))


class _Pieces:
    def __init__(self, batches: Iterable[Batch], rows: Sequence[int], most: int) -> None:
        self._batches, self._rows, self._most = batches, rows, most

    def __iter__(self) -> Iterator[Batch]:
        for index, batch in enumerate(self._batches):
            rows = one.rows_of(batch)
            if [rows] != self._rows[index : index + 1]:
                raise InputError(CHANGED)
            for start in range(0, rows, self._most):
                stop = min(start + self._most, rows)
                yield batch if stop - start == rows else one.take(batch, start, stop)


def packed(batch: Batch) -> Any:
    """As Keras's steps get it."""
    x, y, weights = one.as_tensors(batch)
    return (x, y, weights) if weights is not None else (x,) if y is None else (x, y)


def dataset_of(batches: Sequence[Batch]) -> Any:
    first, *others = (tf.data.Dataset.from_tensors(packed(batch)) for batch in batches)
    return first.concatenate(others[0]) if others else first


def is_plain(arrays: Batch | None) -> bool:
    """Whether Keras's adapter would only cast them."""
    if arrays is None or (arrays[2] is not None and tf.nest.is_nested(arrays[1])):
        return False
    return all(type(a) is np.ndarray and a.dtype.kind in "biuf" for a in one.members(arrays))


def _as_given(given: Given, element: Any) -> Batch:
    return one.as_batch(element) if given.arrays is None else element


def _gives_batches(x: Any) -> bool:
    is_loader = hasattr(x, "on_epoch_end") or hasattr(x, "element_spec")
    is_array = hasattr(x, "shape") or isinstance(x, (list, tuple, dict))
    return is_loader or isinstance(x, Batches) or (isinstance(x, Iterable) and not is_array)


def _adaptable(part: Any) -> Any:
    """Keras's adapter takes neither NumPy's text nor the dtypes that pandas adds."""
    if hasattr(part, "iloc") and part.ndim == 1 and not isinstance(part.dtype, np.dtype):
        part = np.array(part.tolist())[:, None]
    is_text = isinstance(part, np.ndarray) and part.dtype.kind in "SU"
    return tf.convert_to_tensor(part) if is_text or isinstance(part, compat.Variable) else part


def _longest(batch: Batch) -> int:
    sizes = [part.shape[1] for part in one.members(batch) if len(part.shape) > 1]
    ragged = (part for part in one.members(batch) if isinstance(part, tf.RaggedTensor))
    return max([1, *filter(None, sizes), *(int(part.bounding_shape(1)) for part in ragged)])


def _adapted(model: Any, arrays: Batch) -> Any:
    """By Keras's own adapter, except for plain arrays, which it would copy three times."""
    x, y, weights = arrays
    if is_plain(arrays):
        floats = keras_of(model).backend.floatx()
        return one.each(lambda a: private(a, floats if a.dtype.kind == "f" else None), arrays)
    rows, adapters = one.rows_of(arrays), _adapters(model)
    if hasattr(adapters, "select_data_adapter"):
        kind = adapters.select_data_adapter(x, y)
        return next(iter(kind(x, y, sample_weights=weights, batch_size=rows).get_dataset()))
    return next(iter(adapters.get_data_adapter(x, y, weights, rows).get_tf_dataset()))


def _weighted(model: Any, batch: Batch, class_weight: Any) -> Any:
    (x, y, weights), adapters = batch, _adapters(model)
    if y is None or tf.nest.is_nested(y):
        raise InputError("class_weight needs one array of targets. Give sample_weight instead.")
    if hasattr(adapters, "select_data_adapter"):
        weigh = compat.class_weigher(adapters, class_weight)
        return x, y, weigh(*one.as_tensors((y, y, weights)))[2]
    if weights is not None:
        raise InputError("Keras takes class_weight or sample weights, and not both.")
    return x, y, adapters.data_adapter_utils.class_weight_to_sample_weights(y, class_weight)


def _adapters(model: Any) -> Any:
    trainer = sys.modules[keras_of(model).Model.evaluate.__module__]
    older = getattr(trainer, "data_adapter", None)
    return older or importlib.import_module("keras.src.trainers.data_adapters")
