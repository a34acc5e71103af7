"""An accepted step keeps the constraint that the user's own run then measures."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.garage_peer import Target
from legacy_compat import garage, rllab
from tests.truth import assert_close, initialize, variable


def straight_through():
    w = variable(0.49)
    q = w + tf.stop_gradient(tf.round(w) - w)
    return w, -q, q**2 / 2


def first_order_maml():
    """The inner step doubles each move of w, which the held gradient hides."""
    w = variable(1.0)
    adapted = w - 0.5 * tf.stop_gradient(tf.gradients(-(w**2), w)[0])
    return w, -adapted, (adapted - 2) ** 2 / 2


def trust_region(w, loss, constraint, **options):
    return hvp_tf.TrustRegion(loss, constraint, [w], **options).step()


def drop_in(module):
    def step(w, loss, constraint):
        optimizer = module.ConjugateGradientOptimizer()
        unused = {"network_outputs": [loss]} if module is rllab else {}  # As its regressors pass.
        optimizer.update_opt(loss, Target([w]), (constraint, 0.01), [], **unused)
        optimizer.optimize([])
        return optimizer.last_report

    return step


@pytest.mark.parametrize("step", [trust_region, drop_in(garage), drop_in(rllab)])
@pytest.mark.parametrize("problem", [straight_through, first_order_maml])
def test_the_constraint_holds_afterwards(problem, step, session):
    w, loss, constraint = problem()
    initialize()
    start = session.run(w)
    report = step(w, loss, constraint)
    assert report.accepted
    assert report.backtracks > 0
    held, measured = (session.run(w) - start) ** 2 / 2, session.run(constraint)
    assert_close(report.constraint, max(held, measured))
    assert 0 < report.constraint <= 0.01


def test_without_holding_a_stopped_old_policy_constrains_nothing(session):
    w = variable(0.0)
    constraint = (w - tf.stop_gradient(w)) ** 2 / 2 + 100 * (w - tf.stop_gradient(w)) ** 4
    initialize()
    assert trust_region(w, -w, constraint).backtracks > 0
    report = trust_region(w, -w, constraint, hold_stopped=False)
    assert (report.accepted, report.backtracks, report.constraint) == (True, 0, 0)


def test_without_holding_the_loss_is_the_users_own(session):
    w, loss, constraint = first_order_maml()
    initialize()
    report = trust_region(w, loss, constraint, hold_stopped=False)
    assert_close([report.loss_after, report.constraint], np.array(session.run([loss, constraint])))
