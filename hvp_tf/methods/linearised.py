"""Laplace's predictions: linearised, a network turns a Gaussian posterior into Gaussians."""

from __future__ import annotations

import functools
from typing import Any, Iterable

from hvp_tf.autodiff.per_example import entry_gradient, gradient_norms
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.curvature.prediction import Prediction
from hvp_tf.graph.copier import Copier
from hvp_tf.graph.layout import check_graph
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.replay import Replay
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count
from hvp_tf.methods.monte_carlo import gaussian
from hvp_tf.methods.population import evaluate_population
from hvp_tf.runtime.params import as_params


def linearised_predictions(
    outputs: tf.Tensor,
    params: Iterable[Any],
    precision: Any,
    *,
    mean: Any = None,
    samples: int = 0,
    seed: int | None = None,
) -> Prediction:
    """f + J·μ − mean(Jₛ·θₛ), and the diagonal of J·diag(1/precision)·Jᵀ.

    f and J are averaged over `samples` draws θₛ of the posterior, or with none are taken at μ. It
    never holds J. With no draws, dense layers take one backward pass for each column of the
    outputs. All else takes a pass over one row for each output and draw.
    """
    params = as_params(params, outputs)
    check_graph(outputs, "outputs", params.graph)
    check_count(samples, "samples")
    with building(params.graph, "linearised_predictions"):
        centre, precision = gaussian(params, mean, precision)
        noise = tf.random.normal([samples, params.size], dtype=params.dtype, seed=seed)
        points = centre + noise * tf.rsqrt(precision) if samples else centre[None]
        values = tf.reduce_mean(evaluate_population(outputs, params, points), axis=0)
        point = Point(params, once=[outputs])
        copy = point.vouched_slope(point[outputs], outputs, params)
        width = tf.maximum(tf.reduce_prod(tf.shape(copy)[1:]), 1)
        if not copy.shape.rank:
            copy, width = tf.reshape(copy, [-1]), 1

        def shaped(flat: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.cast(flat, values.dtype), tf.shape(values))

        if not samples:
            leaves = point.leaves
            if mean is not None:
                leaves = list(map(tf.identity, params.unflatten(centre)))
                (copy,) = replayed([copy], zip(point.leaves, leaves))
            variance = gradient_norms(copy, leaves, width, params.unflatten(1 / precision))
            return Prediction(values, shaped(variance))
        slope = entry_gradient(copy, point.leaves, width)
        traced = slope.compiled(slope.vector)

        def slope_at(index: tf.Tensor, theta: tf.Tensor) -> tf.Tensor:
            substitutes = [(slope.vector, index), *point.substitutes(params, theta)]
            return Replay([traced], substitutes, Copier()).results[0]

        def shift_and_variance(index: tf.Tensor) -> tf.Tensor:
            slopes = each_row(functools.partial(slope_at, index), points, params.dtype, at_once=10)
            shift = tf.reduce_mean(tf.reduce_sum(slopes * (centre - points), axis=1))
            return tf.stack([shift, tf.reduce_sum(tf.reduce_mean(slopes, axis=0) ** 2 / precision)])

        found = each_row(shift_and_variance, tf.range(tf.size(values)), params.dtype, at_once=2)
        shift, variance = map(shaped, tf.unstack(found, 2, axis=1))
        return Prediction(values + shift, variance)
