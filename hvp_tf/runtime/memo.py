"""Numbers that an optimizer holds in Python, and of which a cluster keeps a copy."""

from __future__ import annotations

import re
import zlib
from typing import Any, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.layout import Layout
from hvp_tf.graph.scopes import building, hoisted
from hvp_tf.runtime import sessions

# A collection whose key is no string stays out of meta graphs.
_MEMOS = ("hvp_tf_memos",)


class Memo:
    """Goes with `params`. It has no variable until a cluster that saves those asks for one."""

    def __init__(self, owner: str, params: Layout, size: int) -> None:
        self._params, self._size = params, size
        about = repr([(each.name, each.shape.as_list()) for each in params])
        self._name = f"{owner}_memo_{zlib.crc32(about.encode()):08x}"
        self.variable: Any = None
        with building(params.graph, owner):
            params.graph.add_to_collection(_MEMOS, self)

    def read(self, session: Any) -> np.ndarray:
        """Zeros until it is written."""
        return np.array(sessions.run(session, self._value))

    def write(self, session: Any, value: np.ndarray) -> None:
        sessions.run(session, self._assignment, {self._new: value})

    def _add_variable(self) -> None:
        place = compat.variable_source(self._params.variables[0]).device
        with hoisted(self._params.graph, "memo"), tf.name_scope(None), tf.device(place):
            # In no collection, so that the user's declarations and savers need not know of it.
            zeros = tf.zeros([self._size], tf.float64)
            self.variable = tf.Variable(
                zeros, trainable=False, collections=[], name=self._name, use_resource=True
            )
            self._value = self.variable.read_value()
            self._new = tf.placeholder(tf.float64, [self._size])
            self._assignment = self.variable.assign(self._new, read_value=False)


def is_memo(name: str) -> bool:
    """Whether a checkpoint's entry is one."""
    return bool(re.search(r"_memo_[0-9a-f]{8}(_\d+)?$", name))


def memos_of(graph: tf.Graph, saved: Sequence[tf.Variable]) -> list[Memo]:
    """Those that go with `saved` variables, each with a variable of its own beside them."""
    ops = {compat.variable_source(variable).op for variable in saved}
    found = [
        memo
        for memo in graph.get_collection(_MEMOS)
        if all(compat.variable_source(variable).op in ops for variable in memo._params)
    ]
    for memo in found:
        if memo.variable is None:
            memo._add_variable()
    return found
