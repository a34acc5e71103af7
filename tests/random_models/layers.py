"""Random networks, whose layers all take and give rows of three numbers.

A network is built on one *track*, as a user would write it, or on two, as its own reference. There
the second track stays at the starting parameters, and stands in for each `stop_gradient`.
"""

import dataclasses
import typing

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
BLOCKS = ["residual", "while", "scan", "cond", "function"]


class Layer(typing.NamedTuple):
    kind: str
    matrix: int
    vector: int
    inner: list


def random_layers(random, count, depth=0):
    """A draw inside a loop cannot be fetched for the reference, so only the top level has any."""

    def layer():
        groups = [PLAIN, STOPS, DRAWS if depth == 0 else PLAIN, BLOCKS if depth < 2 else PLAIN]
        (group,) = random.choices(groups, [14, 2, 2, 3 if depth == 0 else 1])
        inner = random_layers(random, random.randint(1, 2), depth + 1) if group is BLOCKS else []
        return Layer(random.choice(list(group)), random.randint(0, 1), random.randint(2, 3), inner)

    return [layer() for _ in range(count)]


@dataclasses.dataclass
class Builder:
    """`params` has a list for each track. A reference takes the `draws` as placeholders."""

    params: list
    trips: tf.Tensor
    draws: list = dataclasses.field(default_factory=list)

    def network(self, layers, tracks):
        for layer in layers:
            results = self._layer(layer, list(tracks))
            for result, h in zip(results, tracks):
                result.set_shape(h.shape)
            tracks = results
        return list(tracks)

    def _layer(self, layer, tracks):
        kind, is_reference = layer.kind, len(tracks) == 2
        if kind in PLAIN:
            return [
                PLAIN[kind](h, own[layer.matrix], own[layer.vector])
                for h, own in zip(tracks, self.params)
            ]
        if kind in STOPS:
            stop = tf.identity if is_reference else tf.stop_gradient
            return [STOPS[kind](h, lambda f: stop(f(tracks[-1]))) for h in tracks]
        if kind in DRAWS:
            draw, use = DRAWS[kind]
            drawn = draw(tracks[0])
            self.draws.append(tf.placeholder(drawn.dtype, drawn.shape) if is_reference else drawn)
            return [use(h, self.draws[-1]) for h in tracks]
        return self._block(kind, lambda *hs: self.network(layer.inner, hs), tracks)

    def _block(self, kind, inner, tracks):
        if kind == "residual":
            return [h + change for h, change in zip(tracks, inner(*tracks))]
        if kind == "function":
            return tf.function(inner, autograph=False)(*tracks)
        if kind == "cond":
            is_taken = tf.reduce_sum(tracks[-1]) > -0.77
            return tf.cond(is_taken, lambda: inner(*tracks), lambda: [-h for h in tracks], True)
        if kind == "while":
            return tf.while_loop(
                lambda i, *_: i < self.trips, lambda i, *hs: [i + 1, *inner(*hs)], [0, *tracks]
            )[1:]

        def cell(states, rows):
            return [h[0] for h in inner(*((s / 2 + row)[None] for s, row in zip(states, rows)))]

        return tf.scan(cell, tracks, [tf.zeros([3], h.dtype) for h in tracks])
