"""Baselines' Theano-style functions."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputTypeError
from hvp_tf.runtime import sessions
from hvp_tf.runtime.feeds import prepare


class Function:
    """A callable that feeds its arguments to `inputs`, runs `updates` and returns `outputs`.

    Each input is a tensor, or any object with `make_feed_dict(value)`. `givens` holds default
    values for inputs.
    """

    def __init__(
        self,
        inputs: Iterable[Any],
        outputs: Any,
        updates: Iterable[Any] | None,
        givens: Mapping[Any, Any] | None,
        get_session: Callable[[], tf.Session],
    ) -> None:
        self._inputs = list(inputs)
        for each in self._inputs:
            if not (isinstance(each, tf.Tensor) or hasattr(each, "make_feed_dict")):
                raise InputTypeError(f"An input must be a tensor or have make_feed_dict: {each!r}.")
        self._names = [
            getattr(i, "name", "").rpartition("/")[2].split(":")[0] for i in self._inputs
        ]
        self._fetches = outputs, [getattr(update, "op", update) for update in updates or ()]
        self._givens = dict(givens or {})
        self._get_session = get_session

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        session = self._get_session()
        return self._run(session, self._feed(session, arguments, named))

    def _run(self, session: Any, feed: dict[Any, Any], **options: Any) -> Any:
        if any(value is not None for value in options.values()):
            return session.run(self._fetches, feed, **options)[0]
        return sessions.run(session, self._fetches, feed)[0]

    def _feed(self, session: Any, arguments: Any, named: Mapping[str, Any]) -> dict[Any, Any]:
        if len(arguments) > len(self._inputs):
            raise InputTypeError(
                f"Expected at most {len(self._inputs)} values, for {self._names}, "
                f"got {len(arguments)}."
            )
        given = [*self._givens.items(), *zip(self._inputs, arguments)]
        for name, value in named.items():
            if self._names.count(name) != 1 or self._names.index(name) < len(arguments):
                raise InputTypeError(
                    f"{name!r} must name exactly one input that has no value yet. "
                    f"Those are {self._names[len(arguments) :]}."
                )
            given.append((self._inputs[self._names.index(name)], value))
        feed: dict[Any, Any] = {}
        for target, value in given:
            is_tensor = isinstance(target, tf.Tensor)
            feed.update(
                {target: adjust_shape(target, value)} if is_tensor else target.make_feed_dict(value)
            )
        return prepare(feed, session.graph)


def adjust_shape(placeholder: tf.Tensor, data: Any) -> Any:
    """Adds or drops axes of size 1 to make `data` fit `placeholder`.

    If that cannot make it fit, `data` is returned unchanged.
    """
    if placeholder.shape.is_compatible_with(np.shape(data)):
        return data
    sizes = [size for size in np.shape(data) if size != 1]
    wanted = placeholder.shape.as_list()
    spare = len(sizes) - sum(size not in (1, None) for size in wanted)
    shape = []
    for size in wanted:
        takes_an_axis = spare > 0 if size is None else size != 1
        spare -= size is None
        shape.append(sizes.pop(0) if takes_an_axis and sizes else 1)
    fits = not sizes and placeholder.shape.is_compatible_with(shape)
    return np.reshape(data, shape) if fits else data
