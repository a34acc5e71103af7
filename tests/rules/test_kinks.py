"""Smooth losses that are written with kinks, and the near misses of each pattern."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.rules.table import FAMILIES, RULES
from tests.truth import assert_close, initialize, variable

relu = tf.nn.relu


def derivatives(function, point):
    """The value at a copy of the point, the gradient and the Hessian."""
    w = variable(point)
    loss = tf.reduce_sum(function(*tf.unstack(w)))
    initialize()
    moved = hvp_tf.FlatParams([w]).substitute(point, loss)
    value, gradient = tf.get_default_session().run([moved, hvp_tf.flat_gradient(loss, [w])])
    return value, gradient, hvp_tf.Hessian(loss, [w]).bind() @ np.eye(len(point))


def guarded_root(floor, at_zero=0.0):
    def function(a, b):
        q = tf.square(a) + tf.square(b)
        return tf.where(tf.equal(q, 0), 0 * q + at_zero, tf.sqrt(tf.maximum(q, floor))) ** 2

    return function


CASES = {
    "xlogy": (tf.math.xlogy, [0, 2], 0, [np.log(2), 0], [[0, 0.5], [0.5, 0]]),
    "xdivy": (tf.math.xdivy, [0, 2], 0, [0.5, 0], [[0, -0.25], [-0.25, 0]]),
    "complex_size": (lambda a, b: abs(tf.complex(a, b)) ** 2, [0, 0], 0, [0, 0], 2 * np.eye(2)),
    "log_add_exp": (
        lambda a, b: tf.maximum(a, b) + tf.log1p(tf.exp(-abs(a - b))),
        [1, 1],
        1 + np.log(2),
        [0.5, 0.5],
        [[0.25, -0.25], [-0.25, 0.25]],
    ),
    "two_relus": (lambda a: relu(a) - relu(-a), [0], 0, [1], [[0]]),
    "two_squared_relus": (lambda a: relu(a) ** 2 + relu(-a) ** 2, [0], 0, [0], [[2]]),
    "both_extremes": (
        lambda a, b: tf.maximum(a, b) * tf.minimum(a, b),
        [2, 2],
        4,
        [2, 2],
        [[0, 1], [1, 0]],
    ),
    "signed_size": (lambda a: tf.sign(a) * abs(a), [0], 0, [1], [[0]]),
    "relu_of_a_square": (lambda a: relu(a * a), [0], 0, [0], [[2]]),
    # Near misses
    "high_floor": (guarded_root(1), [0.3, 0.4], 1, [0, 0], np.zeros((2, 2))),
    "low_floor": (guarded_root(1e-3), [0.01, 0], 1e-3, [0, 0], np.zeros((2, 2))),
    "other_value_at_zero": (guarded_root(1e-320, 3.0), [0.3, 0.4], 0.25, [0.6, 0.8], 2 * np.eye(2)),
    "cube_of_a_root": (lambda a: tf.sqrt(a) ** 3, [4], 8, [3], [[0.375]]),
    "two_roots": (lambda a: tf.sqrt(a) * tf.sqrt(4 * a), [4], 8, [2], [[0]]),
    "lone_relu": (relu, [0], 0, [0], [[0]]),
    "kinks_in_two_places": (lambda a: relu(a) + 3 * relu(1 - a), [0], 3, [-3], [[0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_closed_forms(name, session):
    function, point, *expected = CASES[name]
    for found, wanted in zip(derivatives(function, point), expected):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


def test_the_square_of_a_negative_numbers_root_stays_nan(session):
    w = variable(-1.0)
    initialize()
    squares = [hvp_tf.FlatParams([w]).substitute([at], tf.sqrt(w) ** 2) for at in (-1.0, 2.0)]
    negative, positive = session.run(squares)
    assert np.isnan(negative)
    assert_close(positive, 2)


def test_no_op_has_two_rules():
    assert sorted(kind for family in FAMILIES for kind, _ in family.RULES) == sorted(RULES)
