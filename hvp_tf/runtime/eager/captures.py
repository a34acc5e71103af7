"""Watches the Python values that a trace of some functions may have read.

Those are what their code can name: closures, globals, defaults, and the attributes, items and
functions that lead on from there. A library's object is watched by its constructor's arguments.
"""

from __future__ import annotations

import collections
import functools
import inspect
import os
import sys
import types
import zlib
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat

_LIBRARIES = {"absl", "hvp_tf", "keras", "numpy", "pandas", "scipy", "tensorflow", "tf_keras"}
_LIBRARIES |= {"keras_hub", "sonnet", "tensorflow_probability", "transformers"}
# Python calls these without naming them, and Keras keeps a layer's parts under the last two.
_IMPLIED = ("__call__", "__getitem__", "call", "_layers", "_self_tracked_trackables")
_TAKE_ALL = ("__dict__", "asdict", "vars")
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))
_ABSENT = object()


class _Watch(NamedTuple):
    read: Callable[[], Any]
    value: Any
    is_same: Callable[[Any, Any], bool]

    def holds(self) -> bool:
        now = self.read()
        return now is self.value or self.is_same(now, self.value)


class Captures:
    """The values as they are now. `names` are attributes that a library's code reads."""

    def __init__(self, roots: Iterable[Any], names: Sequence[str] = ()) -> None:
        self._walk = functools.partial(_Walk, list(roots), names)
        self._watches = self._walk().watches
        self._own: set[Hashable] = set()

    def have_changed(self) -> bool:
        return not all(map(_Watch.holds, self._watches.values()))

    def settle(self) -> None:
        """Follows a call of the functions. What that changed, such as a counter, is their own."""
        self._own.update(place for place, watch in self._watches.items() if not watch.holds())
        watches = self._walk(self._own).watches
        self._watches = {place: each for place, each in watches.items() if place not in self._own}


class _Walk:
    def __init__(
        self, roots: Iterable[Any], names: Sequence[str], skipped: Iterable[Hashable] = ()
    ) -> None:
        self.watches: dict[Hashable, _Watch] = {}
        self._skipped = set(skipped)
        self._names = {*_IMPLIED, *names}
        self._seen: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._pending = list(roots)
        while self._pending:  # New code names new attributes, also of what has been seen.
            while self._pending:
                value = self._pending.pop()
                if isinstance(value, str):  # It may be for `getattr`.
                    self._names.add(value)
                elif not isinstance(value, _PLAIN) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for owner in self._owners:
                self._attributes(owner)

    def _watch(self, owner: Any, name: Hashable, read: Callable[[], Any]) -> None:
        if (id(owner), name) not in self.watches and (id(owner), name) not in self._skipped:
            self.watches[id(owner), name] = watch = _Watch(read, read(), _is_equal)
            self._pending.append(watch.value)

    def _visit(self, value: Any) -> None:
        if compat.is_tensor(value) or value is _ABSENT or isinstance(value, types.CodeType):
            return
        if isinstance(value, np.ndarray) or (_is_library(type(value)) and hasattr(value, "iloc")):
            self._watch(value, None, functools.partial(_checksum, value))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, (classmethod, staticmethod)):
            self._pending.append(value.__func__)
        elif isinstance(value, (tuple, frozenset)):
            self._pending += [*value, type(value)]
        elif isinstance(value, (list, set, dict, collections.deque)):
            read = functools.partial(_members, value)
            self.watches[id(value), None] = _Watch(read, read(), _are_equal)
            self._pending += [*read(), type(value)]
        elif not (isinstance(value, (type, types.ModuleType)) and _is_library(value)):
            self._owners.append(value)
            self._pending += value.__mro__ if isinstance(value, type) else [type(value)]

    def _function(self, function: types.FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if _is_library(sys.modules.get(function.__globals__.get("__name__", ""))):
            return
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._owners.append(function)
        self._watch(function, "__code__", functools.partial(getattr, function, "__code__"))
        for cell in function.__closure__ or ():
            self._watch(cell, None, functools.partial(_contents, cell))
        codes, scope = [function.__code__], function.__globals__
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            self._pending += map(sys.modules.get, code.co_names)  # It may import them.
            for name in scope.keys() & set(code.co_names):
                self._watch(scope, ("global", name), functools.partial(scope.get, name, _ABSENT))

    def _attributes(self, owner: Any) -> None:
        kind: Any = type(owner)
        own, names = getattr(owner, "__dict__", {}), self._names
        if callable(owner) and not isinstance(owner, (type, types.FunctionType)):
            names = names | _arguments(kind) if own else names
        takes_all = not (names.isdisjoint(_TAKE_ALL) or callable(owner) or inspect.ismodule(owner))
        for name in list(own) if takes_all else names.intersection(own):
            self._watch(owner, name, functools.partial(own.get, name, _ABSENT))
        if isinstance(owner, (type, types.ModuleType, types.FunctionType)):
            return
        for name in names.intersection(_class_attributes(kind)).difference(own):
            # It may be a slot, and otherwise the instance may come to hide the class's.
            is_slot = isinstance(getattr(kind, name), types.MemberDescriptorType)
            look = functools.partial(getattr, owner) if is_slot else own.get
            self._watch(owner, name, functools.partial(look, name, _ABSENT))
        if hasattr(kind, "__getattr__"):  # As absl's flags and configurations have.
            for name in names.intersection(dir(owner)).difference(own, dir(kind)):
                self._watch(owner, name, functools.partial(_plain_attribute, owner, name))


@functools.lru_cache(maxsize=256)
def _arguments(kind: type) -> frozenset[str]:
    """The names under which a library's layer, loss or `tf.function` keeps its settings."""
    makers = (vars(each).get("__init__") for each in kind.__mro__ if _is_library(each))
    codes = [inspect.unwrap(each).__code__ for each in makers if inspect.isfunction(each)]
    names = [
        n for code in codes for n in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    ]
    return frozenset([*names, *(f"_{name}" for name in names)])


@functools.lru_cache(maxsize=256)
def _class_attributes(kind: type) -> frozenset[str]:
    return frozenset(name for each in kind.__mro__ if not _is_library(each) for name in vars(each))


def _is_library(value: Any) -> bool:
    """Whether a class or a module is Python's own, or one that no user changes as they go."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    is_standard = path.startswith(os.path.dirname(os.__file__)) and "-packages" not in path
    return is_standard or name in sys.builtin_module_names or name.partition(".")[0] in _LIBRARIES


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has not been assigned yet.
        return _ABSENT


def _plain_attribute(owner: Any, name: str) -> Any:
    try:
        value = getattr(owner, name)
    except Exception:  # A flag that is not parsed, say.
        return _ABSENT
    return value if isinstance(value, _PLAIN) or value is getattr(owner, name) else _ABSENT


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _checksum(value: Any) -> str:
    array = np.ascontiguousarray(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.view(np.uint8).data
    return f"{np.shape(value)} {zlib.crc32(content)}"


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is tuple and type(second) is tuple:
        return _are_equal(first, second)
    return type(first) is type(second) and isinstance(first, _PLAIN) and bool(first == second)


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(first, second)
    return len(first) == len(second) and all(a is b or _is_equal(a, b) for a, b in pairs)
