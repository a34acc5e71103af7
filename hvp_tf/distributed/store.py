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
        self._keys = tf.placeholder(tf.int64, [None], name="keys")
        self._values = tf.placeholder(tf.string, [None], name="values")
        self._found = tf.raw_ops.LookupTableFindV2(
            table_handle=self._table, keys=self._keys, default_value=""
        )
        self._inserted = self.insert(self._keys, self._values)

    def insert(self, keys: Any, values: Any) -> tf.Operation:
        return tf.raw_ops.LookupTableInsertV2(table_handle=self._table, keys=keys, values=values)

    def get(self, session: tf.Session, keys: Sequence[int]) -> list[bytes]:
        return list(session.run(self._found, {self._keys: keys}))

    def put(self, session: tf.Session, entries: Mapping[int, bytes]) -> None:
        """Writes all the entries at once."""
        values = np.array(list(entries.values()), object)  # NumPy's own strings drop zeros.
        session.run(self._inserted, {self._keys: list(entries), self._values: values})
