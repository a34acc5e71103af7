import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import heads
from tests.truth import assert_close, initialize, variable

LEGAL = [1, 0, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("illegal", [2, 1000, -3e38, np.inf, np.nan])
def test_an_illegal_logit_touches_nothing(session, dtype, illegal):
    logits = variable([1, illegal, 3], dtype)
    entropy = heads.masked_entropy(logits, LEGAL)
    kl = heads.masked_kl(tf.stop_gradient(logits), logits, LEGAL)
    initialize()
    assert_close(session.run(heads.masked_softmax(logits, LEGAL)), [0.119203, 0, 0.880797])
    assert_close(
        np.exp(session.run(heads.masked_log_softmax(logits, LEGAL))), [0.119203, 0, 0.880797]
    )
    assert session.run(entropy) == pytest.approx(0.365334, abs=1e-6)
    assert_close(session.run(hvp_tf.hvp(kl, [logits], [1, 5, 0])), [0.104994, 0, -0.104994], 1e-5)
    assert_close(
        session.run(hvp_tf.flat_gradient(entropy, [logits])), [0.209987, 0, -0.209987], 1e-5
    )


def test_rows_with_their_own_masks_and_with_no_legal_action(session):
    logits, legal = variable([[0, 1000, 1], [1, 2, 3]]), [[True, False, True], [False] * 3]
    other = np.zeros((2, 3))
    total = tf.reduce_sum(
        heads.masked_entropy(logits, legal) + heads.masked_kl(other, logits, legal)
    )
    initialize()
    assert_close(
        session.run(heads.masked_softmax(logits, legal)), [[0.268941, 0, 0.731059], [0] * 3]
    )
    assert_close(
        session.run(heads.masked_kl(logits, other, legal)), [np.log(2) - 0.582203, 0], 1e-5
    )
    assert session.run(heads.masked_sample(logits, legal))[1] == -1
    product = session.run(hvp_tf.hvp(total, [logits], np.arange(6)))
    assert np.flatnonzero(product).tolist() == [0, 2]
    assert np.isfinite(product).all()


def test_samples_follow_the_probabilities(session):
    logits = tf.tile([[0.0, 1e30, 1.0]], [100_000, 1])
    counts = np.bincount(session.run(heads.masked_sample(logits, LEGAL, seed=1)))
    assert counts[1] == 0
    assert counts[0] / 100_000 == pytest.approx(0.268941, abs=0.005)
    decided = heads.masked_sample(logits, LEGAL, seed=tf.constant([1, 2]))
    assert np.array_equal(session.run(decided), session.run(decided))
    with pytest.raises(hvp_tf.HvpError, match="one entry for each action"):
        heads.masked_softmax(logits, [1, 0])


def test_legal_logits_that_are_not_finite_and_masks_for_one_row(session):
    logits, legal = [0, -np.inf, -np.inf, np.nan], [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert session.run(heads.masked_sample(logits, legal)).tolist() == [0, 1, 3]
    assert session.run(heads.masked_entropy(logits, legal[:2])).tolist() == [0, 0]
