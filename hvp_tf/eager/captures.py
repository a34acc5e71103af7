"""Watches the Python values that a trace of some functions may have read.

Those are what their code can name: closures, globals, defaults, and the attributes, items and
functions that lead on from there. A library's object is watched by its constructor's arguments.
"""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import os
import sys
import types
import weakref
from collections import abc
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.runtime.holding import checksum

_LIBRARIES = {"absl", "hvp_tf", "keras", "numpy", "pandas", "scipy", "tensorflow", "tf_keras"}
_LIBRARIES |= {"keras_hub", "sonnet", "tensorflow_probability", "transformers"}
# Python and Keras read these without the user's code naming them.
_IMPLIED = {"__bool__", "__call__", "__contains__", "__float__", "__getattr__", "__getitem__"}
_IMPLIED |= {"__index__", "__int__", "__iter__", "__len__"}
_IMPLIED |= {"call", "lookup_table", "_layers", "_self_tracked_trackables"}
_REFLECTION = {"__dict__", "__getattr__", "asdict", "attrgetter", "getattr", "hasattr", "vars"}
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))
_METHODS = (types.MethodType, types.BuiltinMethodType, classmethod, staticmethod)
_ABSENT = object()


class _Watch(NamedTuple):
    read: Callable[[], Any]
    value: Any
    # False if the code could read it only under a name that it computes.
    is_named: bool

    def holds(self) -> bool:
        now = self.read()
        return now is self.value or _is_equal(now, self.value)


class Captures:
    """The values as they are now. `names` are attributes that a library's code reads."""

    def __init__(self, roots: Iterable[Any], names: Sequence[str] = ()) -> None:
        self._walk = functools.partial(_Walk, list(roots), names)
        # What the functions themselves keep changing, such as a counter or a log.
        self._own: set[Hashable] = set()
        self.renew()

    def changes(self) -> tuple[bool, bool]:
        """Whether a trace is out of date; and whether it may be, which a comparison must tell."""
        changed = [(place, each) for place, each in self._watches.items() if not each.holds()]
        return any(w.is_named and place not in self._own for place, w in changed), bool(changed)

    def settle(self) -> None:
        """Follows a call of the functions. What they set for the first time is not their own."""
        changed = ((place, each.value) for place, each in self._watches.items() if not each.holds())
        self._own.update(p for p, value in changed if value is not None and p[1] != "present")
        self.renew()

    def renew(self) -> None:
        walk = self._walk()
        self._watches, self.values = walk.watches, list(walk.seen.values())


class _Walk:
    def __init__(self, roots: Sequence[Any], names: Sequence[str]) -> None:
        self.watches: dict[Any, _Watch] = {}
        self.seen: dict[int, Any] = {}
        # Of attributes and globals that the code reads, and the texts that it could use as such.
        self._names = {*_IMPLIED, *names}
        self._globals: set[str] = set()
        self._texts: set[str] = set()
        self._owners: list[Any] = []
        self._roots, self._pending = roots, list(roots)
        while self._pending:  # New code names new attributes, also of what has been seen.
            while self._pending:
                value = self._pending.pop()
                if isinstance(value, str):
                    self._texts.add(value)
                elif not isinstance(value, _PLAIN) and id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(value)
            if self._names & {"environ", "getenv"} and id(os.environ) not in self.seen:
                self._pending.append(os.environ)
            for owner in self._owners:
                self._attributes(owner)
                if isinstance(owner, abc.Mapping):
                    self._items(owner)

    def _watch(self, owner: Any, name: Hashable, *call: Any, is_named: bool = True) -> None:
        """`call` is a function that reads the value, and then its arguments."""
        known, read = self.watches.get((id(owner), name)), functools.partial(call[0], *call[1:])
        if not known or is_named > known.is_named or name == "present":
            self.watches[id(owner), name] = watch = _Watch(read, read(), is_named)
            self._pending += [] if known or name == "present" else [watch.value]

    def _visit(self, value: Any) -> None:
        if compat.is_tensor(value) or value is _ABSENT or isinstance(value, types.CodeType):
            return
        kind = type(value)
        if isinstance(value, np.ndarray) or hasattr(kind, "iloc") or hasattr(kind, "tocoo"):
            self._watch(value, None, _checksum, value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, _METHODS):
            self._pending += [getattr(value, name, None) for name in ("__self__", "__func__")]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property) or kind.__name__ == "cached_property":
            self._pending.append(getattr(value, "fget", None) or value.func)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif not (isinstance(value, (type, types.ModuleType)) and _is_library(value)):
            if isinstance(value, (list, set, collections.deque)):
                self._watch(value, None, tuple, value)
            self._pending += value if isinstance(value, (tuple, frozenset)) else ()
            if kind not in (list, tuple):
                self._owners.append(value)
                self._pending += value.__mro__ if isinstance(value, type) else [kind]

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._pending.append(getattr(function, "__wrapped__", None))
        if _is_library(sys.modules.get(scope.get("__name__", ""))):
            return
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._owners.append(function)
        self._watch(function, "__code__", getattr, function, "__code__")
        for cell in function.__closure__ or ():
            self._watch(cell, None, _lasting, getattr, cell, "cell_contents")
        # A root's arguments are the batch, but for `self` and those that have defaults.
        last = code.co_argcount - len(function.__defaults__ or ())
        firsts = (inspect.ismethod(f) for f in self._roots if getattr(f, "__func__", f) is function)
        batch = code.co_varnames[next(firsts, last) : last]
        attributes, variables, modules, texts = _reads(code, batch)
        self._names |= attributes
        self._globals |= variables
        self._pending += [*texts, *map(sys.modules.get, modules)]
        for name in variables:
            self._watch(scope, ("global", name), scope.get, name, _ABSENT)

    def _items(self, mapping: Mapping[Any, Any]) -> None:
        names = frozenset(self._texts | self._names)
        self._watch(mapping, "present", _present, names, mapping)
        self._watch(mapping, "size", len, mapping, is_named=False)
        takes_all = not self._names.isdisjoint(("items", "values"))
        for name in list(mapping):
            is_named = takes_all or name in names or not isinstance(name, str)
            self._watch(mapping, ("item", name), _lasting, mapping.get, name, is_named=is_named)

    def _attributes(self, owner: Any) -> None:
        kind: Any = type(owner)
        own: Any = compat.attributes_of(owner)
        is_instance = not isinstance(owner, (type, types.FunctionType, types.ModuleType))
        reflects = not _REFLECTION.isdisjoint(self._globals) or "__dict__" in self._names
        names = self._names | self._texts if reflects else self._names
        if is_instance and own and callable(owner):
            names = names | _arguments(kind)
        hidden = own if reflects and is_instance and not callable(owner) else ()
        for name in names.intersection(own).union(hidden):
            self._watch(owner, ("attribute", name), own.get, name, _ABSENT, is_named=name in names)
        if not is_instance:
            return
        if own is compat.attributes_of(owner) and not isinstance(owner, abc.Mapping):
            self._watch(owner, "present", _present, frozenset(names), own)
        others = names & _slots(kind)
        if hasattr(kind, "__getattr__") and _is_library(kind):  # As absl's flags have.
            others |= names.intersection(dir(owner)).difference(own, dir(kind))
        for name in others:
            self._watch(owner, ("attribute", name), _lasting, getattr, owner, name)


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType, batch: tuple[str, ...]) -> list[frozenset[str]]:
    """The attributes, globals, modules and texts that it reads. The `batch`'s are left out."""
    found: list[set[str]] = [set(), set(), set(), set()]
    steps = list(dis.get_instructions(code))
    for before, step in zip([steps[0], *steps], steps):
        is_batch = before.opname.startswith("LOAD_FAST") and before.argval in batch
        if step.opname in ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            found[0].update(() if is_batch else [step.argval])
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"):
            found[2 if step.opname == "IMPORT_NAME" else 1].add(step.argval)
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            found = [a | b for a, b in zip(found, _reads(value, ()))]
        members = value if isinstance(value, tuple) else [value]
        found[3].update(each for each in members if isinstance(each, str))
    return list(map(frozenset, found))


@functools.lru_cache(maxsize=256)
def _arguments(kind: type) -> frozenset[str]:
    """The names under which a library's layer, loss or `tf.function` keeps its settings."""
    makers = (vars(each).get("__init__") for each in kind.__mro__ if _is_library(each))
    codes = [inspect.unwrap(each).__code__ for each in makers if inspect.isfunction(each)]
    names = [n for c in codes for n in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount]]
    return frozenset([*names, *(f"_{name}" for name in names)])


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> frozenset[str]:
    pairs = (pair for each in kind.__mro__ if not _is_library(each) for pair in vars(each).items())
    return frozenset(name for name, each in pairs if inspect.ismemberdescriptor(each))


def _is_library(value: Any) -> bool:
    """Whether a class or a module is Python's own, or one that no user changes as they go."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    is_standard = path.startswith(os.path.dirname(os.__file__)) and "-packages" not in path
    return is_standard or name in sys.builtin_module_names or name.partition(".")[0] in _LIBRARIES


def _lasting(read: Callable[..., Any], *arguments: Any) -> Any:
    """What `read` gives, unless that is a new object each time, as a view is."""
    try:
        value = read(*arguments)
    except Exception:  # A cell that is not assigned yet, or a flag that is not parsed.
        return _ABSENT
    return value if isinstance(value, _PLAIN) or value is read(*arguments) else _ABSENT


def _present(names: frozenset[str], own: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(filter(names.__contains__, own))


def _checksum(value: Any) -> tuple[Any, int]:
    return np.shape(value), checksum([value.tocoo().data if hasattr(value, "tocoo") else value])


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        pairs = zip(first, second)
        return len(first) == len(second) and all(a is b or _is_equal(a, b) for a, b in pairs)
    return isinstance(first, _PLAIN) and bool(first == second)
