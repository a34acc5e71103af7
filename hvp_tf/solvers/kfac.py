"""K-FAC as a preconditioner: it changes how fast a solve converges, never what it converges to.

A layer's block is taken as A ⊗ G, the second moments of its inputs and of the noise that one
backward pass brings to its outputs. That noise has the variance of the loss's curvature at the
network's outputs. Other variables get a diagonal.
"""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf.autodiff.backprop import gradients, or_zeros
from hvp_tf.autodiff.heads import NetworkAndHead
from hvp_tf.autodiff.linear_map import VectorFunction
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.solvers.layers import SampledLayer, find_layers

# Added to a factor, as a share of its mean eigenvalue, so that it has an inverse in float32.
_RIDGE = 1e-4
# Inverting a wider factor would cost more than it saves.
_WIDEST = 2049


def is_kfac(preconditioner: Any) -> bool:
    """Raises for any other name."""
    if isinstance(preconditioner, str) and preconditioner != "kfac":
        raise InputError(f'The only preconditioner with a name is "kfac", got {preconditioner!r}.')
    return isinstance(preconditioner, str)


def kfac(network: NetworkAndHead, damping: tf.Tensor) -> VectorFunction:
    """Applies a positive definite estimate of (the loss's curvature + damping·I)⁻¹."""
    params, leaves, outputs = network.layout, network.leaves, network.outputs
    # For signs s, |H·s| estimates H's diagonal, and is exactly that where H is diagonal.
    signs = [_signs(z, salt) for salt, z in enumerate(network.cut)]
    bends = list(map(tf.abs, or_zeros(network.head.product(signs), network.cut)))
    noise = [tf.sqrt(bend) * sign for bend, sign in zip(bends[: len(outputs)], signs)]
    pulled = gradients(outputs, leaves, noise)
    own = [bend + damping for bend in bends[len(outputs) :]]

    blocks = [
        (layer, _block_inverse(layer, tf.reduce_mean(own[layer.weights])))
        for layer in find_layers(leaves, pulled, noise)
        if max(layer.shape) <= _WIDEST
    ]
    in_layers = {index for layer, _ in blocks for index in layer.members}
    diagonals = {
        index: _positive(own[index] + (0 if slope is None else tf.reduce_mean(tf.square(slope))))
        for index, slope in enumerate(pulled)
        if index not in in_layers
    }

    def precondition(v: tf.Tensor) -> tf.Tensor:
        parts = params.unflatten(v)
        for index, diagonal in diagonals.items():
            parts[index] /= diagonal
        for layer, divide in blocks:
            rows = [tf.reshape(parts[index], [-1, layer.shape[1]]) for index in layer.members]
            pieces = tf.split(divide(tf.concat(rows, 0)), [int(each.shape[0]) for each in rows])
            for index, piece in zip(layer.members, pieces):
                parts[index] = tf.reshape(piece, parts[index].shape)
        return params.flatten(parts)

    return precondition


def _block_inverse(layer: SampledLayer, damping: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    inputs, dtype = layer.inputs, layer.inputs.dtype
    if layer.bias is not None:
        inputs = tf.pad(inputs, [[0, 0], [0, 1]], constant_values=1)
    count = tf.cast(tf.maximum(tf.shape(inputs)[0], 1), dtype)
    a = tf.matmul(inputs, inputs, transpose_a=True) / count
    g = tf.matmul(layer.deltas, layer.deltas, transpose_a=True) * (
        tf.cast(layer.rows, dtype) / count
    )
    a_size, g_size = (tf.reduce_mean(tf.linalg.diag_part(factor)) for factor in (a, g))
    # Each factor, at unit size, takes the root of the damping's share of the block.
    size = _positive(a_size * g_size + _RIDGE**2 * damping)
    ridge = tf.sqrt(damping / size)
    left, right = (_ridged_inverse(*pair, ridge) for pair in ((a, a_size), (g, g_size)))
    right /= size
    return lambda matrix: tf.matmul(tf.matmul(left, matrix), right)


def _ridged_inverse(factor: tf.Tensor, size: tf.Tensor, ridge: tf.Tensor) -> tf.Tensor:
    identity = tf.eye(tf.shape(factor)[0], dtype=factor.dtype)
    width = tf.cast(tf.shape(factor)[0], factor.dtype)
    matrix = tf.div_no_nan(factor, size) + (ridge + _RIDGE * (1 + width / 256)) * identity
    # A factorisation would raise on NaN, which the solver reports by its status.
    root = tf.linalg.cholesky(tf.where_v2(tf.reduce_all(tf.is_finite(matrix)), matrix, identity))
    half = tf.linalg.triangular_solve(root, identity)
    return tf.matmul(half, half, transpose_a=True)


def _positive(diagonal: tf.Tensor) -> tf.Tensor:
    """What has no curvature at all is left unscaled."""
    mean = tf.reduce_mean(diagonal)
    return diagonal + tf.where_v2(mean > 0, _RIDGE * mean, tf.ones_like(mean))


def _signs(like: tf.Tensor, salt: int) -> tf.Tensor:
    uniform = tf.random.stateless_uniform(tf.shape(like), [salt, 0], dtype=like.dtype.base_dtype)
    return tf.sign(uniform - 0.5)
