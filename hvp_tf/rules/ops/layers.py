"""Biases, normalisation, softmax and its losses."""

from __future__ import annotations

import math
import string
from typing import Any, Iterator, Sequence

from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.graph.marks import cut
from hvp_tf.rules.batching import Batching, along_last, contraction, first_axis, rank
from hvp_tf.rules.rule import Gap, Limit, Repair, Rule, always, by_type, linear, one


def _cross_entropy(op: tf.Operation, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    log_p = tf.nn.log_softmax(logits)
    # A class that is masked with -inf, and has no weight, adds nothing.
    masked = tf.equal(labels, 0) & tf.is_inf(log_p)
    loss = -tf.reduce_sum(labels * tf.where_v2(masked, tf.zeros([], log_p.dtype), log_p), axis=1)
    return [loss, tf.exp(log_p) - labels]


def _sparse_cross_entropy(
    op: tf.Operation, logits: tf.Tensor, labels: tf.Tensor
) -> list[tf.Tensor]:
    log_p, classes = tf.nn.log_softmax(logits), tf.range(tf.shape(logits)[1])
    # For a label that is no class, the gather raises. Under XLA or on a GPU, that row is NaN.
    found = tf.gather(classes, labels)
    factor = tf.where_v2(tf.equal(tf.cast(found, labels.dtype), labels), one(logits), math.nan)
    is_label = tf.equal(found[:, None], classes)
    is_label.set_shape(logits.shape)
    loss = -tf.reduce_sum(tf.where_v2(is_label, log_p, tf.zeros([], log_p.dtype)), axis=1)
    return [loss * factor, (tf.exp(log_p) - tf.cast(is_label, logits.dtype)) * factor[:, None]]


def _local_response(op: tf.Operation, x: tf.Tensor) -> list[tf.Tensor]:
    radius, bias, alpha, beta = map(op.get_attr, ("depth_radius", "bias", "alpha", "beta"))
    channels = tf.range(tf.shape(x)[3])
    window = tf.cast(tf.abs(channels[:, None] - channels) <= radius, x.dtype)
    return [x * (bias + alpha * tf.tensordot(tf.square(x), window, 1)) ** -beta]


def _batch_norm(op: tf.Operation, images: tf.Tensor, *vectors: tf.Tensor) -> list[Any]:
    """TensorFlow's gradient ignores the batch's moments, and the moments passed in."""
    scale, offset, old_mean, old_variance = vectors
    data_format = op.get_attr("data_format").decode()
    axes = [axis for axis, letter in enumerate(data_format) if letter != "C"]
    x = tf.cast(images, scale.dtype)

    def spread(vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, [-1 if letter == "C" else 1 for letter in data_format])

    training = op.get_attr("is_training")
    mean = tf.reduce_mean(x, axes) if training else old_mean
    centred = x - spread(mean)
    variance = tf.reduce_mean(tf.square(centred), axes) if training else old_variance
    y = centred * spread(scale * tf.rsqrt(variance + op.get_attr("epsilon"))) + spread(offset)
    moments = [mean, variance]
    if training:
        count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
        moments[1] = variance * count / tf.maximum(count - 1, 1)
        attrs = op.node_def.attr
        rate = attrs["exponential_avg_factor"].f if "exponential_avg_factor" in attrs else 1
        if rate != 1:
            moments = [old + rate * (new - old) for old, new in zip(vectors[2:], moments)]
    return [tf.cast(y, images.dtype), *moments, mean, variance, tf.zeros([], scale.dtype)]


def _unclipped(op: tf.Operation, inputs: Sequence[tf.Tensor], *_: Any) -> Limit | None:
    if op.get_attr("cell_clip") <= 0:
        return None
    cells = clone(op, list(map(cut, inputs)))[1]
    reason = "a cell state is clipped, which its gradient ignores"
    return Limit(tf.abs(cells) < op.get_attr("cell_clip"), reason, "Use an LSTMCell instead.")


def _bias_batching(op: tf.Operation) -> Iterator[Batching]:
    letters = string.ascii_letters[: rank(op.inputs[0])]
    channel = letters[-1 if op.get_attr("data_format") == b"NHWC" else 1]
    if op.type == "BiasAdd":
        return contraction([letters, channel], letters)
    return contraction([letters], channel)


def _batch_norm_batching(op: tf.Operation) -> list[Batching]:
    return [] if op.get_attr("is_training") else [Batching({0: 0}, 0, results=slice(1))]


RULES = by_type(
    {
        "BiasAdd": Rule(forward=linear, batching=_bias_batching, in_loops=always),
        "BiasAddGrad": Rule(forward=linear, batching=_bias_batching),
        "Softmax": Rule(backward_terms=tf.multiply, batching=along_last, in_loops=always),
        "LogSoftmax": Rule(
            backward_terms=lambda seed, result: seed, batching=along_last, in_loops=always
        ),
        "SoftmaxCrossEntropyWithLogits": Rule([Repair(1, _cross_entropy)]),
        "SparseSoftmaxCrossEntropyWithLogits": Rule(
            [Repair(2, _sparse_cross_entropy)], batching=first_axis(0, 1)
        ),
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": Rule(
            [Repair(2, _batch_norm)], batching=_batch_norm_batching
        ),
        "LRN": Rule([Repair(2, _local_response)], batching=first_axis(0)),
        "BlockLSTM LSTMBlockCell": Rule(limit=_unclipped),
        "BlockLSTMV2": Rule(gap=Gap(1, "its gradient is wrong")),
    }
)
