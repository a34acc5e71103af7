"""Gradients that keep an ensemble's particles apart, so that they approximate a posterior.

Each of the N rows xᵢ of `particles` is one particle. The matching row of `gradients`, G, is the
gradient of a loss, the negative log-density. With d the squared distances between the particles,
the bandwidth is h = median(d) / max(ln N, 1), the kernel is K = exp(−d/h), and the repulsion is Rᵢ
= Σⱼ (2/h)·Kᵢⱼ·(xᵢ − xⱼ).
"""

from __future__ import annotations

from typing import Any, Callable

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import building_on
from hvp_tf.graph.settings import check_setting, setting_tensor
from hvp_tf.methods.parts import as_matrix

_RIDGE = 1e-5


def svgd_gradient(particles: Any, gradients: Any, *, repulsive_weight: Any = 1.0) -> tf.Tensor:
    """The gradient of Stein variational gradient descent: (K·G − repulsive_weight·R) / N.

    The N rows of `particles` have the loss gradients G. This module's docstring defines the kernel
    K and the repulsion R.
    """

    def rule(g: tf.Tensor, kernel: tf.Tensor, push: tf.Tensor) -> tf.Tensor:
        return (tf.matmul(kernel, g) - push) / tf.cast(tf.shape(g)[0], g.dtype)

    return _apply("svgd_gradient", rule, particles, gradients, repulsive_weight)


def gfsf_gradient(particles: Any, gradients: Any, *, repulsive_weight: Any = 1.0) -> tf.Tensor:
    """Gradient flow with smoothed test functions: G − repulsive_weight·(K + 10⁻⁵·I)⁻¹·R.

    The arguments and the symbols are those of `svgd_gradient`.
    """

    def rule(g: tf.Tensor, kernel: tf.Tensor, push: tf.Tensor) -> tf.Tensor:
        return g - tf.linalg.solve(kernel + _RIDGE * tf.eye(tf.shape(g)[0], dtype=g.dtype), push)

    return _apply("gfsf_gradient", rule, particles, gradients, repulsive_weight)


def _apply(name: str, rule: Callable[..., tf.Tensor], x: Any, g: Any, weight: Any) -> tf.Tensor:
    with building_on(name, x, g):
        check_setting(weight, "repulsive_weight", tf.get_default_graph())
        x = as_matrix(x, "particles")
        dtype = x.dtype.base_dtype
        g = as_matrix(g, "gradients", dtype)
        if not x.shape.is_compatible_with(g.shape):
            raise InputError(f"particles have shape {x.shape}, but gradients {g.shape}.")
        # In float64, since distances come from a Gram matrix, and GFSF's solve is ill-conditioned.
        kernel, push = _kernel_and_push(tf.cast(x, tf.float64))
        scale = setting_tensor(weight, tf.float64)
        result = rule(tf.cast(g, tf.float64), kernel, push * scale)
        return tf.cast(result, dtype)


def _kernel_and_push(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    x -= tf.reduce_mean(x, axis=0)
    gram = tf.matmul(x, x, transpose_b=True)
    sums = tf.linalg.diag_part(gram)[:, None] + tf.linalg.diag_part(gram)
    distances = sums - 2 * gram
    # Equal particles must be exactly 0 apart, or rounding would set the bandwidth.
    distances *= tf.cast(distances > 1e-14 * sums, tf.float64)
    ordered = tf.sort(tf.reshape(distances, [-1]))
    count = tf.cast(tf.shape(x)[0], tf.float64)
    bandwidth = ordered[(tf.size(ordered) - 1) // 2] / tf.maximum(tf.log(count), 1)
    bandwidth = tf.where_v2(bandwidth > 0, bandwidth, tf.ones_like(bandwidth))
    kernel = tf.exp(-distances / bandwidth)
    pull = tf.reduce_sum(kernel, axis=1, keepdims=True) * x - tf.matmul(kernel, x)
    return kernel, 2 / bandwidth * pull
