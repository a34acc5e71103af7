"""Each ordinary spelling of a recurrent network has its loop opened, and the right product."""

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.spellings import FAMILIES, new_data
from hvp_tf import compat
from tests import truth
from tests.autodiff.test_sequences import has_loop_of_ours

SPELLINGS = {name: each for family in FAMILIES.values() for name, each in family.items()}
QUICK = "cond before", "scan with no start", "a running total"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.thorough(name not in QUICK)) for name in SPELLINGS],
)
def test_a_spelling(session, name):
    data = new_data(3, tf.float64)
    loss, variables = SPELLINGS[name](data), tf.trainable_variables()
    truth.initialize()
    hessian = hvp_tf.Hessian(loss, variables)
    assert has_loop_of_ours(hessian)
    # The width is 3 too. The longest loop is compiled.
    for rows, steps in [(3, 3), (1, 2), (1, 1), (2, 33)][: 2 if name in QUICK else 4]:
        feed = data.feed(rows, steps + (name == "scan with no start"))
        truth.assert_is_hessian_product(hessian.bind(feed).dot, loss, variables, feed, 1e-5)


def test_gates_are_split_and_never_padded(session):
    loss = SPELLINGS["sliced gates"](new_data(3, tf.float64))
    program = hvp_tf.Hessian(loss, tf.trainable_variables()).programs().product
    looped = {op.type for op in program.ops if compat.is_in_context(op)}
    assert "ConcatV2" in looped
    assert "StridedSliceGrad" not in looped
