"""With a repair switched off, `check` fails and names the op. With it on, `check` passes."""

import dataclasses
import inspect
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from hvp_tf.autodiff import smoothness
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


def pool(name):
    """A pool that keeps its input's size, or the op of its backward pass."""
    rank = 5 if "3D" in name else 4
    settings = {"ksize": [1, 1, 3, 1, 1][:rank], "strides": [1] * rank, "padding": "SAME"}

    def function(x):
        images = tf.reshape(x, [1, 1, 3, 1, 1][:rank])
        if "Grad" not in name:
            return tf.nest.flatten(getattr(raw, name)(input=images, **settings))[0]
        given = {"orig_input": images, "orig_output": raw.MaxPool(input=images, **settings)}
        return getattr(raw, name)(**given, grad=tf.sin(images), **settings)

    backward = " ".join(kind for kind in RULES if re.match("MaxPool.*Grad", kind))
    point = [1, 1 + 2e-6, 1 - 2e-6] if rank == 5 else [1, 3, 2]
    return Case(function, point, name.replace("With", "GradWith"), backward)


def dilated(name):
    def function(x):
        images, filters = tf.reshape(x, [1, 3, 3, 1]), tf.reshape(x[:4], [2, 2, 1, 1])
        options = {"strides": ONES, "dilations": [1, 2, 2, 1], "padding": "SAME"}
        return getattr(raw, name)(input=images, filter=filters, **options)

    return Case(function, normal(9), is_needed=compat.uses_onednn() != (name == "Conv2D"))


def batch_norm(name):
    def function(x):
        options = {"scale": x[0, 0, 0], "offset": x[0, 0, 1], "mean": [], "variance": []}
        return getattr(raw, name)(x=x, **options)[2]

    return Case(function, IMAGE)


def segments(name):
    """The second segment is empty."""
    options = {"segment_ids": [0, 0, 2], "indices": [1, 0, 1], "num_segments": 3}
    parameters = inspect.signature(getattr(raw, name)).parameters
    options = {key: value for key, value in options.items() if key in parameters}

    def function(x):
        return tf.cumsum(tf.tanh(getattr(raw, name)(data=x, **options) / 4))

    point = [0, 0, 3] if "Prod" in name else [1, 2, 3]
    return Case(function, point, is_needed=not (IS_TF1 and name.startswith("SparseSegmentSum")))


def resize(name):
    return Case(lambda x: getattr(raw, name)(images=x, size=[4, 2]), IMAGE)


def transform(name):
    lengths = [2, 2][: 1 + name.endswith("2D")]

    def function(x):
        given = tf.complex(x, x**2) if name.startswith("I") else x
        return tf.real(getattr(raw, name)(input=given, fft_length=lengths))

    return Case(function, normal(3, 4))


def on_complex(function):
    return lambda x: tf.real((1 + 2j) * function(tf.complex(x[0], x[1])))


def sum_by_shapeless_ids(x):
    return tf.unsorted_segment_sum(x, tf.placeholder_with_default([1, -1], None), 2)


def listed(x):
    items = list_ops.tensor_list_from_tensor(x, [3])
    return list_ops.tensor_list_gather(items, [1, 0, 1], x.dtype)


def each(make, prefix):
    return {name: make(name) for name in RULES if re.match(prefix, name) and RULES[name].repairs}


CASES = {
    "Einsum": Case(
        lambda x: tf.einsum("...i,ij->...j", tf.reshape(x, [2, 1, 2]), tf.reshape(x, [2, 2])),
        [0.1, 0.2, 0.3, 0.4],
        is_needed=False,
    ),
    "BatchMatMulV2": Case(
        lambda x: raw.BatchMatMulV2(x=tf.reshape(x, [2, 1, 2]), y=tf.reshape(x, [2, 2])),
        normal(4),
        is_needed=False,
    ),
    "Mul": Case(lambda x: (lambda d: d * d)(norm(x)), ZEROS, "Sqrt"),
    "Square": Case(lambda x: tf.square(norm(x)), ZEROS, "Sqrt"),
    "Pow": Case(lambda x: x ** np.float32([0, 1, 2]), ZEROS),
    "Xlogy": Case(lambda x: tf.math.xlogy(x[0], x[1]), [0, 2], is_needed=IS_TF1),
    "Xdivy": Case(lambda x: tf.math.xdivy(x[0], x[1]), [0, 2]),
    "Xlog1py": Case(lambda x: raw.Xlog1py(x=x[0], y=x[1]), [0, 2], is_needed=IS_TF1),
    "Atan2": Case(lambda x: tf.atan2(x[0, :1], x[1]), ANY, is_needed=IS_TF1),
    "Softsign": Case(tf.nn.softsign, ANY, is_needed=IS_TF1),
    "Abs": Case(lambda x: tf.cos(tf.abs(x)), ZEROS, "Cos"),
    "BesselI0e": Case(lambda x: tf.exp(abs(x)) * tf.math.bessel_i0e(x), ZEROS, "Mul"),
    "BesselI1e": Case(lambda x: tf.exp(abs(x)) * tf.math.bessel_i1e(x), ZEROS, "Mul"),
    "Relu": Case(lambda x: tf.nn.relu(x * x), ZEROS),
    "Maximum": Case(lambda x: tf.maximum(0.0, x * x), ZEROS),
    "Cumprod": Case(tf.cumprod, [0, 0, 3]),
    "Cholesky": Case(tf.linalg.cholesky, LOWER),
    "LogMatrixDeterminant": Case(lambda x: tf.reduce_prod(tf.linalg.slogdet(x)), np.eye(2)),
    "Digamma": Case(tf.digamma, [-8.5, -20.5]),
    "Sign": Case(on_complex(lambda z: raw.Sign(x=z)), ANY),
    "MulNoNan": Case(on_complex(lambda z: tf.math.multiply_no_nan(z, z + 1)), ANY),
    "SquaredDifference": Case(on_complex(lambda z: tf.squared_difference(z, 1)), ANY),
    "EuclideanNorm": Case(on_complex(tf.math.reduce_euclidean_norm), ANY),
    "RGBToHSV": Case(tf.image.rgb_to_hsv, [0.5, -0.2, -0.4]),
    "TensorScatterUpdate": Case(lambda x: tf.tensor_scatter_nd_update(x[0], [[1]] * 3, x[1]), ANY),
    "Svd": Case(
        lambda x: 1e6 * tf.linalg.svd(1e-6 * x, compute_uv=False), LOWER, is_needed=not IS_TF1
    ),
    "MatrixDeterminant": Case(tf.linalg.det, [[1, 2], [2, 4]] if IS_TF1 else np.eye(2)),
    "MatrixInverse": Case(lambda x: tf.linalg.inv(x, adjoint=True), LOWER, is_needed=IS_TF1),
    "SoftmaxCrossEntropyWithLogits": Case(
        lambda x: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=x * x)[0], ANY
    ),
    "SparseSoftmaxCrossEntropyWithLogits": Case(
        lambda x: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=[2, 0])[0],
        ANY,
        is_needed=IS_TF1,
    ),
    "LRN": Case(tf.nn.lrn, IMAGE),
    "DynamicStitch": Case(
        lambda x: tf.dynamic_stitch([[0, 1, 2], [1, 3, 4]], tf.unstack(x)), ANY, is_needed=IS_TF1
    ),
    "TensorListGather": Case(listed, ANY),
    **each(dilated, "(Conv2D|DepthwiseConv2dNative)$"),
    **each(pool, "MaxPool(|V2|3D|Grad|GradV2|WithArgmax)$"),
    **each(batch_norm, "FusedBatchNorm"),
    **each(segments, ".*Segment"),
    "UnsortedSegmentSum": Case(sum_by_shapeless_ids, ANY, is_needed=IS_TF1),
    **each(resize, "Resize"),
    **each(transform, "I?RFFT"),
}


def checked(case):
    w = variable(case.point, np.float32)
    y = tf.reshape(case.function(tf.tanh(0 * w) + w), [-1])
    loss = tf.reduce_sum(tf.sin(y + 1 + tf.cast(tf.range(tf.size(y)), y.dtype)))
    initialize()
    return hvp_tf.check(hvp_tf.Hessian(loss, [w]))


def can_run(name):
    lacks_dilations = name.startswith("Depthwise") and not (IS_TF1 or compat.uses_onednn())
    lacks_gradient = IS_TF1 and name == "SegmentProd"
    return hasattr(raw, name) and not (lacks_dilations or lacks_gradient)


# The others run in `make sweep`.
QUICK = ("Cholesky", "MaxPool", "Square")
NAMES = [pytest.param(n, marks=pytest.mark.thorough(n not in QUICK)) for n in CASES if can_run(n)]


@pytest.mark.parametrize("name", NAMES)
def test_a_repaired_op_passes(name, session):
    report = checked(CASES[name])
    assert report.ok, str(report)


@pytest.mark.parametrize("name", NAMES)
def test_check_names_the_op_whose_repair_is_off(name, session, monkeypatch):
    case = CASES[name]
    for kind in [name, *case.also.split()]:
        rule = dataclasses.replace(RULES[kind], repairs=(), rewrite=None, is_flat=False)
        monkeypatch.setitem(RULES, kind, rule)
    monkeypatch.setattr(smoothness, "factor", lambda *_: None)  # It would refuse at a kink.
    report = checked(case)
    assert report.ok != case.is_needed, str(report)
    if case.is_needed:
        assert re.search(rf"(at fault is|through) {case.culprit or name} op", str(report))


def test_every_repair_has_a_case():
    covered = {kind for name, case in CASES.items() for kind in [name, *case.also.split()]}
    # Without theirs, these kernels read or write memory that is not theirs.
    covered.update(kind for kind in RULES if re.search("Conv.*Backprop", kind))
    assert {name for name, rule in RULES.items() if rule.repairs or rule.rewrite} <= covered
