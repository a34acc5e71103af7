"""A few byte strings under numbers, kept on a server, outside every collection and checkpoint."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from hvp_tf.compat import tf


class Store:
    """The ops of one lookup table. It needs no initialiser, and a missing key reads as b""."""

    def __init__(self, name: str) -> None:
        self._table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.string, shared_name=name
        )
        self.keys = tf.placeholder(tf.int64, [None], name="keys")
        self.values = tf.placeholder(tf.string, [None], name="values")
        self.found = self.find(self.keys)
        self.inserted = self.insert(self.keys, self.values)

    def find(self, keys: Any) -> tf.Tensor:
        return tf.raw_ops.LookupTableFindV2(table_handle=self._table, keys=keys, default_value="")

    def insert(self, keys: Any, values: Any) -> tf.Operation:
        return tf.raw_ops.LookupTableInsertV2(table_handle=self._table, keys=keys, values=values)

    def remove(self, keys: Any) -> tf.Operation:
        return tf.raw_ops.LookupTableRemoveV2(table_handle=self._table, keys=keys)

    def get(self, session: tf.Session, keys: Sequence[int]) -> list[bytes]:
        return list(session.run(self.found, {self.keys: keys}))

    def put(self, session: tf.Session, entries: Mapping[int, bytes], op: Any = None) -> None:
        """Writes all the entries at once, by `op` if there is more to do after."""
        values = np.array(list(entries.values()), object)  # NumPy's own strings drop zeros.
        session.run(op or self.inserted, {self.keys: list(entries), self.values: values})
