"""Random networks, whose layers all take and give rows of three numbers.

A network is built on one *track*, as a user would write it, or on two, as its own reference. There
the second track stays at the starting parameters, and stands in for each `stop_gradient`.
"""

import dataclasses
import typing

import numpy as np
import tensorflow.compat.v1 as tf

SHAPES = [(3, 3), (3, 3), (3,), (3,)]


@tf.custom_gradient
def _cube(x):
    square = x * x
    return square * x, lambda dy: 3 * dy * square


def _normalised(h, axis):
    mean, variance = tf.nn.moments(h, [axis], keep_dims=True)
    return (h - mean) * tf.rsqrt(variance + 0.1)


def _gram(h):
    return tf.matmul(h, h, transpose_a=True) + tf.eye(3, dtype=h.dtype)


def _image(h):
    return tf.reshape(h, [-1, 1, 3, 1])


def _convolved(h, w, b):
    filters = tf.reshape(w[0], [1, 3, 1, 1])
    return tf.reshape(tf.nn.conv2d(_image(h), filters, [1] * 4, "SAME"), [-1, 3])


def _pooled(h, w, b):
    return tf.reshape(tf.nn.max_pool(_image(h), [1, 1, 2, 1], [1] * 4, "SAME"), [-1, 3])


def _some_rows(h, w, b):
    """Those rows alone go through a layer. There may be none."""
    places = tf.where(h[:, 0] > 0.3)
    changed = tf.tanh(tf.matmul(tf.gather_nd(h, places), w))
    return h + tf.scatter_nd(places, changed, tf.shape(h, out_type=tf.int64))


PLAIN = {
    "dense": lambda h, w, b: tf.tanh(tf.matmul(h, w) + b),
    "dense relu": lambda h, w, b: tf.nn.relu(tf.nn.bias_add(tf.matmul(h, w), b)),
    "transposed": lambda h, w, b: tf.nn.elu(tf.matmul(h, w, transpose_b=True)),
    "linear": lambda h, w, b: tf.matmul(h, w),
    "softplus": lambda h, w, b: tf.nn.softplus(h - b),
    "swish": lambda h, w, b: tf.nn.swish(h),
    "softsign": lambda h, w, b: tf.nn.softsign(h),
    "leaky": lambda h, w, b: tf.nn.leaky_relu(h),
    "abs": lambda h, w, b: tf.abs(h) - 0.3,
    "clip": lambda h, w, b: tf.clip_by_value(h, -0.6, 0.7),
    "custom": lambda h, w, b: _cube(tf.sin(h)),
    "layer norm": lambda h, w, b: _normalised(h, 1) * b,
    "batch norm": lambda h, w, b: _normalised(h, 0) + b,
    "by row": lambda h, w, b: h * tf.sigmoid(tf.reduce_sum(h * b, 1, keepdims=True)),
    "by scalar": lambda h, w, b: h / (1 + tf.reduce_mean(w * w)),
    "outer": lambda h, w, b: tf.reduce_mean(tf.sin(h[:, :, None] * w + b), 1),
    "only a shape": lambda h, w, b: tf.sin(h) + tf.ones_like(h) * b,
    "where": lambda h, w, b: tf.where(h > 0.2, tf.sin(h), h * b),
    "mask": lambda h, w, b: h * tf.cast(h < 0.5, h.dtype),
    "some rows": _some_rows,
    "attention": lambda h, w, b: tf.matmul(tf.nn.softmax(tf.matmul(h, h, transpose_b=True)), h),
    "embedding": lambda h, w, b: h + tf.gather(w, tf.range(tf.shape(h)[0]) % 2),
    "concat": lambda h, w, b: tf.concat([h[:, 1:], h[:, :1] * b[0]], 1),
    "cumprod": lambda h, w, b: tf.cumprod(tf.tanh(h), 1),
    "largest": lambda h, w, b: h - tf.reduce_max(h, 1, keepdims=True),
    "norm": lambda h, w, b: h / (1 + tf.norm(h, axis=1, keepdims=True) ** 2),
    "convolution": _convolved,
    "pool": _pooled,
    "whitened": lambda h, w, b: tf.matmul(h, tf.linalg.inv(tf.linalg.cholesky(_gram(h)))),
    "determinant": lambda h, w, b: h + tf.tanh(tf.linalg.det(w)),
}
# These keep a loop fit to be opened, and batches fit to be joined.
ROWWISE = ["dense", "dense relu", "transposed", "softplus", "by row", "by scalar", "outer", "where"]


def _spectrally_normalised(w):
    def iterate(count, u):
        return count + 1, tf.nn.l2_normalize(tf.matmul(w, tf.matmul(w, u, True)) + 0.1)

    u = tf.while_loop(lambda count, _: count < 2, iterate, [0, tf.ones([3, 1], w.dtype)])[1]
    return w / (1 + tf.reduce_sum(tf.square(tf.matmul(w, u, True))))


def _sized_by_hand(b, fed):
    part = tf.concat([b, -b], 0)[fed.one : fed.one + 3]
    part.set_shape([3])
    return part


def _rate(h, fed):
    return tf.cond(fed.one > 0, lambda: tf.constant(0.7, h.dtype), lambda: tf.ones([], h.dtype))


# These read the other inputs too: a 1, and a context that may have one row for the whole batch.
FED = {
    "cond of weights": lambda h, w, b, fed: tf.tanh(
        h @ tf.cond(fed.one > 0, lambda: w * tf.cast(w > -0.4, w.dtype), lambda: w + 0)
    ),
    "case of weights": lambda h, w, b, fed: tf.tanh(
        h + tf.switch_case(fed.one, [lambda: -b, lambda: tf.sin(b)])
    ),
    "spectral norm": lambda h, w, b, fed: tf.tanh(h @ _spectrally_normalised(w)),
    "cond of constants": lambda h, w, b, fed: tf.sin(h * _rate(h, fed)),
    "sized by hand": lambda h, w, b, fed: tf.tanh(h + _sized_by_hand(b, fed)),
    "context added": lambda h, w, b, fed: tf.tanh(h + fed.context @ w),
    "context as gate": lambda h, w, b, fed: h * tf.sigmoid(fed.context * b),
    "context as divisor": lambda h, w, b, fed: tf.sin(h) / (2 + tf.cos(fed.context)),
    "context as mask": lambda h, w, b, fed: tf.where_v2(fed.context > 0, h * b, tf.sin(h)),
}
STOPS = {
    "stopped factor": lambda h, stop: h * stop(tf.cos),
    "straight through": lambda h, stop: h + stop(lambda h: tf.round(2 * h) / 2 - h),
    "stopped scale": lambda h, stop: h / stop(lambda h: 1 + tf.reduce_max(tf.abs(h))),
}
DRAWS = {
    "dropout": (
        lambda h: tf.random.uniform(tf.shape(h)),
        lambda h, u: h * tf.cast(u > 0.3, h.dtype),
    ),
    "noise": (lambda h: tf.random.normal(tf.shape(h)), lambda h, e: h + tf.cast(e, h.dtype) / 3),
    "mixup": (
        lambda h: tf.random.shuffle(tf.range(tf.shape(h)[0])),
        lambda h, order: 0.7 * h + 0.3 * tf.gather(h, order),
    ),
}

# A model cannot repeat this, so it is only for the data.
DRAWS["python"] = (
    lambda h: tf.py_func(lambda size: np.random.standard_normal(size), [tf.shape(h)], tf.float64),
    DRAWS["noise"][1],
)
LOOPS = ["while", "recurrent", "recurrent", "recurrent from context"]
ON_DATA = ["map_fn", "switched", "function", "while"]
BLOCKS = ["residual", "scan", "cond", *ON_DATA, *LOOPS]


class Layer(typing.NamedTuple):
    kind: str
    matrix: int = 0
    vector: int = 2
    inner: tuple = ()

    def kinds(self):
        return [self.kind, *(kind for layer in self.inner for kind in layer.kinds())]


# A loop in a loop is slow to differentiate, so it is rare.
_FED = [kind for kind in FED for _ in range(1 if kind == "spectral norm" else 5)]
# The odds of each group of layers: at the top, and inside a block.
_GROUPS = [ROWWISE, list(PLAIN), _FED, list(STOPS), list(DRAWS)[:-1], BLOCKS, LOOPS]
STYLES = {
    "any": ([0, 14, 3, 2, 2, 4, 0], [0, 12, 3, 2, 3, 1, 0]),
    "recurrent": ([3, 1, 2, 1, 1, 0, 7], [12, 1, 8, 1, 1, 0, 0]),
    "rowwise": ([10, 3, 2, 0, 0, 0, 0], None),
}


def random_layers(random, style, count, depth=0):
    def layer():
        odds = STYLES[style][min(depth, 1)]
        (group,) = random.choices(_GROUPS, odds if depth < 2 else [*odds[:-2], 0, 0])
        is_block = group in (BLOCKS, LOOPS)
        inner = random_layers(random, style, random.randint(1, 2), depth + 1) if is_block else []
        return Layer(random.choice(group), random.randint(0, 1), random.randint(2, 3), inner)

    return [layer() for _ in range(count)]


def random_augmentation(random):
    """Draws on the data, inside one block or two."""
    layer = Layer(random.choice(list(DRAWS)))
    for _ in range(random.choice([1, 1, 2])):
        layer = Layer(random.choice(ON_DATA), inner=[layer])
    return layer


class Inputs(typing.NamedTuple):
    data: tf.Tensor
    context: tf.Tensor
    trips: tf.Tensor
    one: tf.Tensor
    # The feed's number, and then the count of each loop around a layer.
    place: tuple


@dataclasses.dataclass
class Builder:
    """`params` has a list for each track. A reference takes what the model has drawn."""

    params: list
    draws: object
    _has_drawn_inside: bool = False

    def network(self, layers, tracks, fed):
        for layer in layers:
            results = self._layer(layer, list(tracks), fed)
            for result, h in zip(results, tracks):
                result.set_shape(h.shape)
            tracks = results
        return list(tracks)

    def _layer(self, layer, tracks, fed):
        kind, is_reference = layer.kind, len(tracks) == 2
        weights = [(own[layer.matrix], own[layer.vector]) for own in self.params]
        if kind in PLAIN:
            return [PLAIN[kind](h, *own) for h, own in zip(tracks, weights)]
        if kind in FED:
            return [FED[kind](h, *own, fed) for h, own in zip(tracks, weights)]
        if kind in STOPS:
            stop = tf.identity if is_reference else tf.stop_gradient
            return [STOPS[kind](h, lambda f: stop(f(tracks[-1]))) for h in tracks]
        if kind in DRAWS:
            draw, use = DRAWS[kind]
            # To learn a shape, the user's own block would run too, and make other draws.
            drawn = draw(fed.data if self._has_drawn_inside else tracks[0])
            see = self.draws.recalled if is_reference else self.draws.watched
            drawn = see(id(layer), fed.place, drawn)
            return [use(h, drawn) for h in tracks]

        def inner(hs, count=None, data=fed.data, context=fed.context):
            place = fed.place if count is None else (*fed.place, count)
            seen = fed._replace(data=data, context=context, place=place)
            return self.network(layer.inner, hs, seen)

        by_rows = kind in ("scan", "map_fn")
        results = (_over_rows if by_rows else _block)(kind, inner, tracks, fed)
        self._has_drawn_inside |= not set(DRAWS).isdisjoint(layer.kinds())
        return results


def _block(kind, inner, tracks, fed):
    if kind == "residual":
        return [h + change for h, change in zip(tracks, inner(tracks))]
    if kind == "function":
        return tf.function(lambda *hs: inner(hs), autograph=False)(*tracks)
    if kind in ("cond", "switched"):
        is_taken = tf.reduce_sum(tracks[-1]) > -0.77 if kind == "cond" else fed.one > 0
        return tf.cond(is_taken, lambda: inner(tracks), lambda: [-h for h in tracks], True)
    if kind == "while":
        return tf.while_loop(
            lambda i, *_: i < fed.trips, lambda i, *hs: [i + 1, *inner(hs, i)], [0, *tracks]
        )[1:]

    def cell(states, inputs):
        return inner([s / 2 + x for s, x in zip(states, inputs[1])], inputs[0])

    counts = tf.range(fed.trips + 1)
    steps = [h * tf.cos(tf.cast(counts, h.dtype))[:, None, None] for h in tracks]
    starts = [tf.zeros_like(h) for h in tracks]
    if kind == "recurrent from context":
        is_free = not tracks[0].shape.is_fully_defined()
        starts = [fed.context if is_free else fed.context + zeros for zeros in starts]
    for start, h in zip(starts, tracks):
        start.set_shape(h.shape)
    return [tf.reduce_mean(states, 0) for states in tf.scan(cell, (counts, steps), starts)]


def _over_rows(kind, inner, tracks, fed):
    def on_one(count, rows):
        hs = [row[None] for row in rows]
        return [h[0] for h in inner(hs, count, fed.data[:1], fed.context[:1])]

    def cell(states, inputs):
        return on_one(inputs[0], [s / 2 + row for s, row in zip(states, inputs[1])])

    inputs = tf.range(tf.shape(tracks[0])[0]), tracks
    if kind == "map_fn":
        return tf.map_fn(lambda each: on_one(*each), inputs, [h.dtype for h in tracks])
    return tf.scan(cell, inputs, [tf.zeros([3], h.dtype) for h in tracks])
