"""Watches a model's random draws, wherever they are made, so that a reference can have them too."""

import numpy as np
import tensorflow.compat.v1 as tf


class Draws:
    """A draw is known by its layer and its `place`: the feed's number, and each loop's count.

    While it `repeats`, a model gets the draws that it has had before.
    """

    def __init__(self):
        self._seen, self.repeats, self.changed = {}, False, set()

    def watched(self, layer, place, drawn):
        def watch(place, value):
            first = self._seen.setdefault((layer, *place), value.copy())
            if not (self.repeats or np.array_equal(first, value)):
                self.changed.add((layer, *place))
            return first.copy() if self.repeats else value

        return _through(watch, place, drawn)

    def recalled(self, layer, place, like):
        def recall(place, value):
            return self._seen.get((layer, *place), value).copy()

        return _through(recall, place, like)


def _through(function, place, tensor):
    result = tf.py_func(function, [tf.stack(place), tensor], tensor.dtype, stateful=False)
    result.set_shape(tensor.shape)
    return result
