"""What garage's and rllab's optimizers and products have in common: a target, aliases, pickling."""

from __future__ import annotations

import inspect
from typing import Any

from hvp_tf.errors import HvpError

_PICKLE_FORMAT = 1


def call_target(target: Any, method: str, *arguments: Any) -> Any:
    """Calls a policy's method for its trainable variables. Only older policies must be told so."""
    function = getattr(target, method)
    parameters = inspect.signature(function).parameters.values()
    takes_tags = any(p.name == "trainable" or p.kind is p.VAR_KEYWORD for p in parameters)
    return function(*arguments, **({"trainable": True} if takes_tags else {}))


def alias(name: str) -> Any:
    """Another spelling of an attribute."""
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class Reusable:
    """Pickles its settings, and not the attributes in `_GRAPH_STATE`, which set-up makes anew."""

    _GRAPH_STATE: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(self._GRAPH_STATE), "_format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_format", 1) > _PICKLE_FORMAT:
            raise HvpError("This was pickled by a later release of hvp-tf. Upgrade to open it.")
        vars(self).update(dict.fromkeys(self._GRAPH_STATE), **state)

    def _require(self, state: Any, method: str) -> Any:
        if state is None:
            raise HvpError(
                f"Call {method} first. An unpickled {type(self).__name__} needs it again."
            )
        return state
