"""Many products in one run, which pauses after each to be told the next vector.

That spares a cluster's session a remote call for each product. The run has a thread of its own, and
the caller's thread does the rest: all waits and errors are the caller's.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import queue
from typing import Any, Callable

import numpy as np

from hvp_tf import compat
from hvp_tf.autodiff.linear_map import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.waiting import in_background

_OPEN: dict[int, Relay] = {}
_NUMBERS = itertools.count()


def relay_loop(multiply: VectorFunction, first: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """Multiplies `first`, and then whatever the relay of that `number` sends, until it closes."""

    def advance(_: tf.Tensor, vector: tf.Tensor) -> list[tf.Tensor]:
        results = tf.numpy_function(_swap, [number, multiply(vector)], [tf.bool, first.dtype])
        results[0].set_shape([])
        results[1].set_shape(first.shape)
        return list(results)

    return compat.light_while(lambda is_open, _: is_open, advance, [tf.constant(True), first])[0]


class Relay:
    """A function from a vector to its product. `run(first, number)` must run a `relay_loop`."""

    def __init__(self, run: Callable[[np.ndarray, int], Any]) -> None:
        self._run, self._number = run, next(_NUMBERS)
        self._running: concurrent.futures.Future[Any] | None = None
        # None is the last of each.
        self._vectors: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()
        self._products: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        if self._running is None:
            _OPEN[self._number] = self
            self._running = in_background(lambda: self._run(vector, self._number))
            self._running.add_done_callback(lambda _: self._products.put(None))
        else:
            self._vectors.put(vector.copy())  # TensorFlow may write over it.
        product = self._products.get()
        if product is None:
            self._running.result()
        assert product is not None
        return product

    def close(self) -> None:
        """Ends the run."""
        _OPEN.pop(self._number, None)
        self._vectors.put(None)
        if self._running:
            concurrent.futures.wait([self._running])


def _swap(number: int, product: np.ndarray) -> tuple[bool, np.ndarray]:
    relay = _OPEN.get(int(number))
    if relay is None:  # The caller has given up on this run.
        return False, product
    relay._products.put(product.copy())
    vector = relay._vectors.get()
    return vector is not None, product if vector is None else vector
