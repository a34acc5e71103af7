"""Predictions and losses of networks that are sampled from a posterior over the weights."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_tensor, check_scalar
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_count
from hvp_tf.methods.parts import flat_or_number, present_values
from hvp_tf.methods.population import evaluate_each
from hvp_tf.runtime.params import FlatParams, as_params


def gaussian_predictions(
    outputs: Any,
    params: Iterable[Any],
    precision: Any,
    *,
    mean: Any = None,
    samples: int = 20,
    seed: int | None = None,
) -> Any:
    """Evaluates `outputs` at each sample θ ~ N(mean, 1/precision), and stacks the results.

    `precision` is a flat vector or one number. `mean` defaults to the variables' current values.
    """
    params = as_params(params, outputs)
    with building(params.graph, "gaussian_predictions"):
        centre, precision = gaussian(params, mean, precision)

        def sample(seed: tf.Tensor) -> tf.Tensor:
            noise = tf.random.stateless_normal([params.size], seed, dtype=params.dtype)
            return centre + noise * tf.rsqrt(precision)

        return evaluate_each(outputs, params, _seeds(samples, seed), sample)


def binary_predictions(
    outputs: Any, params: Iterable[Any], natural: Any, *, samples: int = 20, seed: int | None = None
) -> Any:
    """Evaluates `outputs` at each sample of weights in {−1, 1}, and stacks the results.

    Each weight is 1 with probability sigmoid(2·natural), where `natural` is its natural parameter.
    """
    params = as_params(params, outputs)
    with building(params.graph, "binary_predictions"):
        chance = tf.sigmoid(2 * flat_or_number(natural, "natural", params))

        def sample(seed: tf.Tensor) -> tf.Tensor:
            uniform = tf.random.stateless_uniform([params.size], seed, dtype=params.dtype)
            return 2 * tf.cast(uniform < chance, params.dtype) - 1

        return evaluate_each(outputs, params, _seeds(samples, seed), sample)


def sign_predictions(outputs: Any, params: Iterable[Any], natural: Any) -> Any:
    """`outputs` at the most likely binary weights: 1 where `natural` ≥ 0, and −1 elsewhere."""
    params = as_params(params, outputs)
    with building(params.graph, "sign_predictions"):
        is_one = flat_or_number(natural, "natural", params) >= 0
        return params.substitute(2 * tf.cast(is_one, params.dtype) - 1, outputs)


def noisy_loss(
    loss: tf.Tensor,
    params: Iterable[Any],
    mean: Any,
    log_std: Any,
    *,
    samples: int = 1,
    seed: int | None = None,
) -> tf.Tensor:
    """The loss at θ = mean + exp(log_std)·ε, averaged over `samples` standard normal vectors ε.

    The result is differentiable with respect to `mean` and `log_std`.
    """
    params = as_params(params, loss)
    check_scalar(loss, "The loss", params.graph)
    check_count(samples, "samples", least=1)
    with building(params.graph, "noisy_loss"):
        noise = tf.random.normal([samples, params.size], dtype=params.dtype, seed=seed)
        centre = as_tensor(mean, "mean", (params.size,), params.dtype)
        rows = centre + tf.exp(flat_or_number(log_std, "log_std", params)) * noise
        return tf.add_n([params.substitute(row, loss) for row in tf.unstack(rows)]) / samples


def gaussian(params: FlatParams, mean: Any, precision: Any) -> tuple[tf.Tensor, tf.Tensor]:
    centre = present_values(params) if mean is None else flat_or_number(mean, "mean", params)
    return centre, flat_or_number(precision, "precision", params, positive=True)


def _seeds(samples: int, seed: int | None) -> tf.Tensor:
    """Only these are drawn at once: the samples themselves could fill the memory."""
    check_count(samples, "samples", least=1)
    return tf.random.uniform([samples, 2], 0, 2**62, tf.int64, seed=seed)
