"""A smooth loss at a kink is right or refused. A true kink keeps its side, and costs nothing."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import methods
from hvp_tf.autodiff import smoothness
from tests.truth import IS_TF1, assert_close, initialize, normal, variable, weights

relu, total, most, least = tf.nn.relu, tf.reduce_sum, tf.reduce_max, tf.reduce_min
euclidean_norm = tf.norm if IS_TF1 else tf.math.reduce_euclidean_norm  # It has no gradient there.
A, ZEROS, TIE, CROSS = normal(3, 2), [0.0, 0.0], [2.0, 2.0], [[0, 1], [1, 0]]


def like(w, value):
    return tf.constant(value, w.dtype.base_dtype)


def filled(w, fill, is_gap=None):
    is_gap = tf.equal(w, 0) if is_gap is None else is_gap
    safe = tf.where(is_gap, tf.ones_like(w), w)
    return tf.where(is_gap, fill + 0 * w, tf.sin(safe) / safe)


def halves(w, sign=-1):
    both = relu(tf.concat([w, -w], 0))
    return both[:2] + sign * both[2:]


def two_matmuls(w):
    return relu(like(w, A) @ w[:, None]) - relu(like(w, -A) @ w[:, None])


def in_a_loop(function):
    return lambda w: tf.scan(lambda h, x: h + function(x * w), like(w, [1.0, 2.0]), 0 * function(w))


def in_calls(w):
    call = tf.function(relu, autograph=False)
    return tf.square(call(1 * w) - call(-w))


def pooled(w):
    return tf.nn.max_pool(tf.reshape(w, [1, 2, 1, 1]), [1, 2, 1, 1], [1] * 4, "VALID")


def segment(w):
    return tf.unsorted_segment_max(w, [0, 0], 1)


EYE = np.eye(2)
# A function, a point, and the Hessian of its sum.
SMOOTH = {
    "filled_gap": (lambda w: filled(w, 1), ZEROS, -EYE / 3),
    "cosine_of_a_norm": (lambda w: tf.cos(tf.norm(w)), ZEROS, -EYE),
    "both_extremes": (lambda w: most(w) * least(w), TIE, CROSS),
    "concatenation": (lambda w: halves(w) ** 2, ZEROS, 2 * EYE),
    "two_matmuls": (lambda w: two_matmuls(w) ** 2, ZEROS, 2 * A.T @ A),
    "bessel": (lambda w: tf.math.bessel_i0(w) + tf.math.bessel_i1(w), ZEROS, EYE / 2),
    "one_gap_of_two": (lambda w: filled(w, 1), [0, np.pi], np.diag([-1 / 3, 2 / np.pi**2])),
    "gap_by_size": (lambda w: filled(w, 1, ~(abs(w) > 0)), ZEROS, -EYE / 3),
    "gap_by_two_tests": (lambda w: filled(w, 1, ~(w > 0) & ~(w < 0)), ZEROS, -EYE / 3),
    "gap_by_a_branch": (
        lambda w: tf.cond(tf.equal(w[0], 0), lambda: 1 + 0 * w[0], lambda: tf.sin(w[0]) / w[0]),
        ZEROS,
        np.diag([-1 / 3, 0]),
    ),
    "gap_in_a_loop": (in_a_loop(lambda w: filled(w, 1)), ZEROS, -2 * EYE),
    "steep_gap": (lambda w: filled(30 * w, 1), ZEROS, -300 * EYE),
    "lopsided_gap": (lambda w: filled(w, 1) * tf.exp(w), ZEROS, 2 * EYE / 3),
    "quotient": (lambda w: tf.div_no_nan(tf.sin(w) ** 3, w), ZEROS, 2 * EYE),
    "bare_root": (lambda w: tf.cos(tf.sqrt(total(w * w))), ZEROS, -EYE),
    "norm_op": (lambda w: tf.cosh(euclidean_norm(w)), ZEROS, EYE),
    "complex_size": (lambda w: tf.cos(abs(tf.complex(w[0], w[1]))), ZEROS, -EYE),
    "cosine_of_abs": (lambda w: tf.cos(abs(w)), ZEROS, -EYE),
    "one_extreme": (lambda w: most(w) * (total(w) - most(w)), TIE, CROSS),
    "opposite_extremes": (lambda w: -most(w) * most(-w), TIE, CROSS),
    "segments": (lambda w: -segment(w) * segment(-w), TIE, CROSS),
    "pools": (lambda w: -pooled(w) * pooled(-w), TIE, CROSS),
    "sort_and_extreme": (lambda w: tf.sort(w)[0] * most(w), TIE, CROSS),
    "picks": (lambda w: w[tf.argmax(w)] * w[tf.argmin(w)], TIE, CROSS),
    "one_matmul": (
        lambda w: (relu(w[:, None] @ like(w, [[1, -1]])) @ like(w, [[1], [-1]])) ** 2,
        ZEROS,
        2 * EYE,
    ),
    "broadcast": (lambda w: relu(w[:, None] * like(w, [1, -1])) ** 2, ZEROS, 2 * EYE),
    "opposite_rows": (lambda w: relu(like(w, np.r_[A, -A]) @ w[:, None]) ** 2, ZEROS, 2 * A.T @ A),
    "pairs": (lambda w: relu(w[:, None] - w) ** 2, TIE, [[2, -2], [-2, 2]]),
    "reversed": (lambda w: relu(w - w[::-1]) ** 2, TIE, [[2, -2], [-2, 2]]),
    "clipped": (lambda w: tf.clip_by_value(tf.concat([w, -w], 0), 0, 1) ** 2, ZEROS, 2 * EYE),
    "a_lone_sign": (lambda w: (tf.sign(w) * w) ** 2, ZEROS, 2 * EYE),
    "a_number_and_a_tensor": (
        lambda w: (relu(w) + tf.maximum(w, 0 * w)) * w**2 + w**2,
        ZEROS,
        2 * EYE,
    ),
    "reshaped": (lambda w: (relu(w) - relu(-w[::-1])[::-1]) ** 2, ZEROS, 2 * EYE),
    "calls": (in_calls, ZEROS, 2 * EYE),
    "cancelling_in_a_loop": (in_a_loop(lambda w: halves(w) ** 2), ZEROS, 12 * EYE),
    "stop_in_a_loop": (in_a_loop(lambda w: halves(w) ** 2 + tf.stop_gradient(w)), ZEROS, 12 * EYE),
    "mapped": (lambda w: tf.map_fn(relu, tf.concat([w, -w], 0)) ** 2, ZEROS, 2 * EYE),
    "only_touches": (lambda w: relu(1 - tf.cos(w)), ZEROS, EYE),
    "size_of_a_divergence": (lambda w: abs(total(tf.exp(w) - 1 - w)), ZEROS, EYE),
}
QUICK = list(SMOOTH)[:6]


def each(cases, quick):
    return [pytest.param(n, marks=pytest.mark.thorough(n not in quick)) for n in cases]


def problem(function, point, dtype=np.float64):
    w = variable(point, dtype)
    loss = total(function(tf.identity(w)))
    initialize()
    return loss, [w]


def assert_right_or_refused(compute, expected, tolerance=1e-5):
    try:
        assert_close(compute(), expected, tolerance)
    except (hvp_tf.UnsupportedOpError, tf.errors.InvalidArgumentError) as error:
        if "the loss is smooth here" not in str(error):
            raise


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", each(SMOOTH, QUICK))
def test_a_smooth_loss_is_right_or_refused_at_that_point_alone(name, dtype, session):
    function, point, expected = SMOOTH[name]
    loss, params = problem(function, point, dtype)
    operator = hvp_tf.Hessian(loss, params)
    assert_right_or_refused(lambda: np.stack([operator.bind() @ v for v in EYE]), expected)
    params[0].load([0.3, 0.7])
    assert np.isfinite(operator.bind() @ EYE[0]).all()


def step(loss, params):
    report = hvp_tf.HessianFree(loss + total(params[0]), params, damping=1e-9).step()
    return [report.loss_after - report.loss_before]


def run(tensor):
    return tf.get_default_session().run(tensor)


# From the outputs w, written with kinks, at 0.
ROUTES = {
    "gradient": (lambda y, p: run(hvp_tf.flat_gradient(total(y), p)), [1, 1]),
    "hvp": (lambda y, p: run(hvp_tf.hvp(total(y * y), p, [1, 2])), [2, 4]),
    "fisher": (lambda y, p: run(hvp_tf.Fisher(total(y * y), p, outputs=y).matvec([1, 2])), [2, 4]),
    "gauss_newton": (
        lambda y, p: hvp_tf.GaussNewton(total(y * y), p, outputs=y).bind() @ [1, 2],
        [2, 4],
    ),
    "differences": (lambda y, p: hvp_tf.FiniteDifference(total(y * y), p).bind() @ [1, 2], [2, 4]),
    "jacobian": (lambda y, p: hvp_tf.Jacobian(y, p).bind() @ [1, 2], [1, 2]),
    "examples": (lambda y, p: run(hvp_tf.per_example_gradients(y, p)), EYE),
    "empirical_fisher": (lambda y, p: hvp_tf.EmpiricalFisher(y + 1, p).bind() @ [1, 2], [0.5, 1]),
    "predictions": (
        lambda y, p: run(methods.linearised_predictions(y, p, 1.0).variance),
        [1, 1],
    ),
    "step": (lambda y, p: step(total(y * y), p), [-0.5]),
}


@pytest.mark.parametrize("name", each(ROUTES, ["gradient", "differences"]))
def test_every_route(name, session):
    w, (route, expected) = variable(ZEROS), ROUTES[name]
    initialize()
    assert_right_or_refused(lambda: route(halves(w), [w]), expected)


def stepped(places):
    return lambda w: tf.gather(like(w, [1, 2, 3]), places(w)) * w**2


# Each has a kink or a jump at the point, or much nearer to it than the differences' step.
NEAR = [1 + 1e-9, 1 + 2e-9]
DIFFERENCED = {
    "abs": (lambda w: tf.cos(abs(w)), ZEROS, -EYE),
    "bessel": (tf.math.bessel_i0, ZEROS, EYE / 2),
    "sort": (lambda w: tf.sort(tf.stack([w, 2 * w])) ** 2 * [1, 2], NEAR, np.diag([10, 20])),
    "order": (stepped(tf.argsort), NEAR, np.diag([2, 4])),
    "cast": (stepped(lambda w: tf.cast(w, tf.int32)), NEAR, 4 * EYE),
    "search": (stepped(lambda w: tf.searchsorted(like(w, [1]), w)), NEAR, 4 * EYE),
    "remainder": (lambda w: (w % 1) ** 2, NEAR, 2 * EYE),
    "selu": (lambda w: tf.nn.selu(w - 1) + w**2, NEAR, 2 * EYE),
}


@pytest.mark.parametrize("name", each(DIFFERENCED, ["abs", "sort", "selu"]))
def test_differences_keep_to_one_side(name, session):
    function, point, expected = DIFFERENCED[name]
    bound = hvp_tf.FiniteDifference(*problem(function, point)).bind()
    assert_close(np.stack([bound @ v for v in EYE]), expected)


@pytest.mark.thorough
def test_the_third_derivative_of_a_product_of_zeros(session):
    product, params = problem(lambda w: tf.cumprod(w)[2], np.zeros(3))
    third = hvp_tf.hvp(hvp_tf.flat_gradient(product, params)[0], params, [0, 1, 0])
    assert_right_or_refused(lambda: run(third), [0, 0, 1])


@pytest.mark.thorough
def test_a_loop_ends_inside_two_of_ours(session):
    def doubled(w):
        return tf.while_loop(lambda x: total(x) < 5, lambda x: 2 * x, [w * w])

    inverse = hvp_tf.Inverse(hvp_tf.Hessian(*problem(doubled, [1.0, 1.0])))
    assert_close(run(inverse.matvec([8.0, 16.0])), [1, 2])


# True kinks with TensorFlow's side, and smooth losses that are right as they stand.
KEPT = {
    "series_in_the_gap": (lambda w: filled(w, 1 - w * w / 6), ZEROS, -EYE / 3),
    "two_halves_of_abs": (lambda w: tf.exp(halves(w, 1)), ZEROS, 0 * EYE),
    "unequal_extremes": (lambda w: (most(w) + 3 * least(w)) ** 2, TIE, 8 + 0 * EYE),
    "only_the_slope_cancels": (lambda w: halves(w) + w * w, ZEROS, 2 * EYE),
    "sum_of_extremes": (lambda w: (most(w) + least(w)) ** 2, TIE, 2 + 0 * EYE),
    "a_jump": (lambda w: filled(w, 5), ZEROS, 0 * EYE),
    "a_steep_series": (lambda w: filled(30 * w, 1 - 150 * w * w), ZEROS, -300 * EYE),
    "a_kink_in_the_curvature": (lambda w: halves(w, 2) ** 2, ZEROS, 0 * EYE),
    "a_median": (
        lambda w: (total(w) - most(w) - least(w)) ** 2,
        [1.0] * 3,
        np.zeros((3, 3)) + 2 / 9,
    ),
    "a_gap_that_stays_shut": (lambda w: filled(0 * w, 1) * w**2, TIE, 2 * EYE),
    "a_flat_minimum": (lambda w: relu(1 - tf.cos(w)) ** 2, ZEROS, 0 * EYE),
    "a_cube": (lambda w: relu(total(tf.sin(w) ** 2)) * total(w), ZEROS, 0 * EYE),
    "an_entropy": (lambda w: tf.math.xlogy(w, w + 1) + filled(abs(w), 0), ZEROS, 2 * EYE),
}


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", each(KEPT, list(KEPT)[:3]))
def test_near_misses_keep_their_answers(name, dtype, session):
    function, point, expected = KEPT[name]
    bound = hvp_tf.Hessian(*problem(function, point, dtype)).bind()
    found = np.stack([bound @ v for v in np.eye(len(point))])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def dense(x, width=3, bias=True):
    y = x @ weights(int(x.shape[1]), width)
    return y + variable(np.zeros(width)) if bias else y


def convolved(x):
    images = tf.reshape(x, [-1, 2, 2, 1])
    maps = tf.nn.conv2d(images, weights(2, 2, 1, 2), [1] * 4, "SAME")
    return tf.nn.bias_add(maps, variable(np.zeros(2)))


def pool(x):
    return tf.reshape(tf.nn.max_pool(x, [1, 2, 2, 1], [1] * 4, "VALID"), [-1, 2])


def clipped_ratio(x):
    logits = dense(relu(dense(x)))
    shifted = logits - most(logits, 1, keepdims=True)
    log_p = total(x[:, :3] * (shifted - tf.log(total(tf.exp(shifted), 1, keepdims=True))), 1)
    ratio, gain = tf.exp(log_p - tf.stop_gradient(log_p)), tf.placeholder(x.dtype, [None])
    return tf.minimum(ratio * gain, tf.clip_by_value(ratio, 0.8, 1.2) * gain)


def residual(x):
    for _ in range(2):
        y = dense(relu(dense(x, bias=False)), 4, bias=False)
        mean, variance = tf.nn.moments(y, [0])
        x = relu(x + tf.nn.batch_normalization(y, mean, variance, weights(4), weights(4), 1e-3))
    return dense(x)


def gated(x):
    kernel, bias = weights(7, 6), variable(np.zeros(6))

    def cell(h, row):
        z = tf.concat([row[None], h], 1) @ kernel + bias
        gate = tf.clip_by_value(0.2 * z[:, :3] + 0.5, 0, 1)
        return relu(gate * h + (1 - gate) * relu(z[:, 3:]))

    return dense(tf.scan(cell, x, tf.zeros([1, 3], x.dtype))[:, 0])


def unrolled(x):
    kernel, bias, states = weights(4, 4), variable(np.zeros(4)), [x]
    for _ in range(3):
        states.append(relu(states[-1] @ kernel + bias + x))
    return dense(most(tf.stack(states[1:]), 0))


def towers(x):
    kernel, bias = weights(4, 3), variable(np.zeros(3))
    return most(relu(x @ kernel + bias), 1) - most(relu(x[::-1] @ kernel + bias), 1)


def penalised(x, penalty):
    return total(dense(relu(dense(x)))) + sum(total(penalty(w)) for w in tf.global_variables())


def leaky(z):
    return tf.where(z > 0, z, 0.1 * z)


ORDINARY = {
    "relus": lambda x: dense(relu(dense(relu(dense(x))))),
    "no_biases": lambda x: dense(relu(dense(relu(dense(x, bias=False)), bias=False)), bias=False),
    "pools": lambda x: dense(pool(relu(convolved(x)))),
    "leaky_pools": lambda x: dense(pool(leaky(convolved(x)))),
    "masks": lambda x: tf.nn.softmax(tf.where(x > 0, dense(relu(dense(x)), 4), 0 * x - 1e9)),
    "clipped_ratio": clipped_ratio,
    "clipped_probabilities": lambda x: tf.clip_by_value(tf.nn.softmax(dense(x)), 1e-7, 1 - 1e-7),
    "logistic": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(
        labels=x, logits=dense(x, 4, bias=False)
    ),
    "huber": lambda x: tf.losses.huber_loss(x, dense(relu(dense(x)), 4)),
    "two_critics": lambda x: tf.minimum(dense(relu(dense(x))), dense(relu(dense(x)))),
    "residual": residual,
    "gated": gated,
    "unrolled": unrolled,
    "towers": towers,
    "unit_weights": lambda x: x @ tf.nn.l2_normalize(weights(4, 3), 0),
    "normed_embeddings": lambda x: tf.nn.moments(tf.gather(weights(4, 3), [0, 2]), [1])[1],
    "lasso": lambda x: penalised(x, abs),
    "norms": lambda x: penalised(x, tf.norm),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_networks_have_nothing_to_examine(name, session, monkeypatch):
    doubts = []
    monkeypatch.setattr(smoothness, "factor", lambda point, found, *_: doubts.append(found))
    x = tf.placeholder(tf.float64, [None, 4])
    loss = total(ORDINARY[name](x) ** 2 if name != "norms" else ORDINARY[name](x))
    hvp_tf.flat_gradient(loss, tf.global_variables())
    assert [[site.op.name for site in doubt] for doubt in doubts[0]] == []


@pytest.mark.parametrize("level", [0.0, 0.1, 1 / 3, 7.7])
def test_the_variance_of_equal_entries_has_its_curvature(level, session):
    w = variable(np.full(7, level))
    hessian = hvp_tf.Hessian(tf.nn.moments(w, [0])[1], [w])
    initialize()
    assert_close(hessian.bind() @ np.eye(7), 2 / 7 * (np.eye(7) - 1 / 7))
