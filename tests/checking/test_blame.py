"""With a repair switched off, `check` fails and names the op. With it on, `check` passes."""

import dataclasses
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.compat import list_ops
from hvp_tf.rules.table import RULES
from tests.truth import IS_TF1, initialize, normal, variable

raw, ONES, ZEROS = tf.raw_ops, [1, 1, 1, 1], np.zeros(3)
ANY, IMAGE, LOWER = normal(2, 3), normal(1, 3, 3, 2), [[2, 0], [0.5, 3]]


@dataclasses.dataclass
class Case:
    function: object
    point: object
    # The first op at fault, if it is not the repaired one.
    culprit: str = ""
    # Other ops' repairs that would make up for this one.
    also: str = ""
    # Elsewhere TensorFlow is right without it.
    is_needed: bool = True


def norm(x):
    return tf.sqrt(tf.reduce_sum(tf.square(x)))


def kernel(x, *shape):
    return tf.reshape(x[: int(np.prod(shape))], shape)


def pooled_twice(name):
    """The op of a pool's backward pass, or of that one's, on a pool that keeps its input's size."""
    rank = 5 if "3D" in name else 4
    settings = {"ksize": [1, 1, 3, 1, 1][:rank], "strides": [1] * rank, "padding": "SAME"}

    def function(x):
        images = tf.reshape(x, [1, 1, 3, 1, 1][:rank])
        pooled = getattr(raw, name.replace("Grad", ""))(input=images, **settings)
        if "Grad" not in name:
            return pooled
        seeds = tf.sin(images)
        return getattr(raw, name)(orig_input=images, orig_output=pooled, grad=seeds, **settings)

    others = " ".join(kind for kind in RULES if kind.startswith("MaxPool"))
    return Case(function, [1, 1 + 2e-6, 1 - 2e-6] if rank == 5 else [1, 3, 2], also=others)


def dilated(name, rank):
    def function(x):
        images, filters = tf.reshape(x, [1, *[3] * rank, 1]), kernel(x, *[2] * rank, 1, 1)
        options = {"strides": [1] * (rank + 2), "dilations": [1, *[2] * rank, 1]}
        return getattr(raw, name)(input=images, filter=filters, padding="SAME", **options)

    return function


def batch_norm(name):
    def function(x):
        options = {"scale": x[0, 0, 0], "offset": x[0, 0, 1], "mean": [], "variance": []}
        return getattr(raw, name)(x=x, **options)[2]

    return Case(function, IMAGE)


def segments(name):
    count = {"num_segments": 3} if "Num" in name else {}
    options = {"indices": [1, 0, 1], "segment_ids": [0, 0, 1], **count}
    return Case(lambda x: getattr(raw, name)(data=x, **options), ANY)


def resize(name):
    return Case(lambda x: getattr(raw, name)(images=x, size=[4, 2]), IMAGE)


def transform(name):
    lengths = [2, 2][: 1 + name.endswith("2D")]

    def function(x):
        given = tf.complex(x, x**2) if name.startswith("I") else x
        return tf.real(getattr(raw, name)(input=given, fft_length=lengths))

    return Case(function, normal(3, 4))


def listed(x):
    items = list_ops.tensor_list_from_tensor(x, [3])
    return list_ops.tensor_list_gather(items, [1, 0, 1], x.dtype)


def each(make, prefix):
    return {name: make(name) for name in RULES if re.match(prefix, name) and RULES[name].repairs}


CASES = {
    "Mul": Case(lambda x: (lambda d: d * d)(norm(x)), ZEROS, "Sqrt"),
    "Square": Case(lambda x: tf.square(norm(x)), ZEROS, "Sqrt"),
    "Pow": Case(lambda x: x ** np.float32([0, 1, 2]), ZEROS),
    "Xlogy": Case(lambda x: tf.math.xlogy(x[0], x[1]), [0, 2], is_needed=True),
    "Xdivy": Case(lambda x: tf.math.xdivy(x[0], x[1]), [0, 2]),
    "Xlog1py": Case(lambda x: raw.Xlog1py(x=x[0], y=x[1]), [0, 2]),
    "Atan2": Case(lambda x: tf.atan2(x[0, :1], x[1]), ANY),
    "Softsign": Case(tf.nn.softsign, ANY),
    "Abs": Case(lambda x: tf.cos(tf.abs(x)), ZEROS, "Cos"),
    "Relu": Case(lambda x: tf.nn.relu(x * x), ZEROS),
    "Maximum": Case(lambda x: tf.maximum(0.0, x * x), ZEROS),
    "Prod": Case(tf.reduce_prod, [0, 2, 3]),
    "Cumprod": Case(tf.cumprod, [2, 0, 3]),
    "Cholesky": Case(tf.linalg.cholesky, LOWER),
    "SelfAdjointEigV2": Case(tf.linalg.eigvalsh, LOWER),
    "Svd": Case(lambda x: 1e6 * tf.linalg.svd(1e-6 * x, compute_uv=False), LOWER),
    "MatrixDeterminant": Case(tf.linalg.det, [[1, 2], [2, 4]] if IS_TF1 else np.eye(2)),
    "MatrixInverse": Case(lambda x: tf.linalg.inv(x, adjoint=True), LOWER),
    "SoftmaxCrossEntropyWithLogits": Case(
        lambda x: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=x * x)[0], ANY
    ),
    "SparseSoftmaxCrossEntropyWithLogits": Case(
        lambda x: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=[2, 0])[0], ANY
    ),
    "LRN": Case(tf.nn.lrn, IMAGE),
    "DynamicStitch": Case(lambda x: tf.dynamic_stitch([[0, 1, 2], [1, 3, 4]], tf.unstack(x)), ANY),
    "TensorListGather": Case(listed, ANY),
    "Conv2D": Case(dilated("Conv2D", 2), normal(9)),
    "Conv3D": Case(dilated("Conv3D", 3), normal(27)),
    "DepthwiseConv2dNative": Case(dilated("DepthwiseConv2dNative", 2), normal(9)),
    **each(pooled_twice, "MaxPool"),
    **each(batch_norm, "FusedBatchNorm"),
    **each(segments, "SparseSegment"),
    **each(resize, "Resize"),
    **each(transform, "I?RFFT"),
}


def checked(case):
    w = variable(case.point, np.float32)
    y = tf.reshape(case.function(tf.tanh(0 * w) + w), [-1])
    loss = tf.reduce_sum(tf.sin(y + 1 + tf.cast(tf.range(tf.size(y)), y.dtype)))
    initialize()
    return hvp_tf.check(hvp_tf.Hessian(loss, [w]))


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(raw, name)])
def test_check_names_the_op_whose_repair_is_off(name, session, monkeypatch):
    case = CASES[name]
    report = checked(case)
    assert report.ok, str(report)
    for kind in [name, *case.also.split()]:
        monkeypatch.setitem(RULES, kind, dataclasses.replace(RULES[kind], repairs=(), rewrite=None))
    report = checked(case)
    assert report.ok != case.is_needed, str(report)
    if case.is_needed:
        assert re.search(rf"(at fault is|through) {case.culprit or name} op", str(report))


def test_every_repair_has_a_case():
    assert {name for name, rule in RULES.items() if rule.repairs or rule.rewrite} == set(CASES)
