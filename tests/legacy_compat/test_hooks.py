"""Attributes and hooks that the originals read, and that their users change."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.garage_peer import Target
from legacy_compat import garage
from legacy_compat.contrib import ScipyOptimizerInterface
from tests.truth import IS_TF1, assert_close, initialize, variable

STEEPNESS = np.array([1.0, 4.0])


class Bowl:
    """Loss −Σθ under the constraint Σ steepness·θ²/2 ≤ 0.5."""

    def __init__(self):
        theta = variable([0.0, 0.0])
        self.target = Target([theta])
        self.optimizer = garage.ConjugateGradientOptimizer(reg_coeff=1e-6)
        constraint = tf.reduce_sum(STEEPNESS * theta**2) / 2
        self.optimizer.update_opt(-tf.reduce_sum(theta), self.target, (constraint, 0.5), [])
        initialize()

    def step(self):
        self.target.set_param_values(np.zeros(2))
        self.optimizer.optimize([])
        return self.target.get_param_values()


def to_the_edge(matrix, bound=0.5):
    return np.sqrt(2 * bound / np.sum(1 / matrix)) / matrix


def test_a_bound_that_is_lowered_between_steps(session):
    bowl = Bowl()
    assert_close(bowl.step(), to_the_edge(STEEPNESS), 1e-5)
    session.graph.finalize()
    bowl.optimizer._max_constraint_val = 0.02
    assert_close(bowl.step(), to_the_edge(STEEPNESS, 0.02), 1e-5)
    assert bowl.optimizer.last_report.route is not hvp_tf.Route.CALLBACK


def test_the_line_search_keeps_to_the_new_bound(session):
    bowl = Bowl()
    bowl.optimizer._max_constraint_val = 0.02
    bowl.optimizer._hvp_approach.build_eval = lambda inputs: lambda v: STEEPNESS * v / 2
    assert_close(bowl.step(), 0.8**2 * to_the_edge(STEEPNESS / 2, 0.02), 1e-5)


def test_other_settings_that_change_between_steps(session):
    bowl = Bowl()
    bowl.step()
    approach = bowl.optimizer._hvp_approach
    approach._reg_coeff = 2.0
    assert_close(bowl.step(), to_the_edge(STEEPNESS + 2), 1e-5)
    approach._hvp_fun["f_hx_plain"] = lambda: lambda v: 3 * v
    assert_close(bowl.step(), to_the_edge(np.full(2, 5)), 1e-5)


def test_fewer_iterations_and_a_replaced_gradient(session):
    bowl = Bowl()
    bowl.step()
    bowl.optimizer._cg_iters = 1
    assert_close(bowl.step(), np.full(2, 0.2**0.5), 1e-5)
    bowl.optimizer._opt_fun["f_grad"] = lambda: lambda: np.ones(2)
    with pytest.raises(hvp_tf.HvpError, match="would not call"):
        bowl.step()


def test_bounds_keyed_by_a_reference_or_by_a_partitioned_variable(session):
    w = variable([3.0], use_resource=True)
    parts = tf.get_variable("parts", [2], tf.float64, partitioner=tf.fixed_size_partitioner(2))
    loss = tf.reduce_sum(w**2) + tf.reduce_sum(tf.convert_to_tensor(parts) ** 2)
    initialize()
    bounds = {w.experimental_ref() if IS_TF1 else w.ref(): (1, 5), parts: (2, 5)}
    ScipyOptimizerInterface(loss, var_to_bounds=bounds).minimize()
    assert_close(hvp_tf.FlatParams([w, *parts]).get(), [1, 2, 2])
    with pytest.raises(hvp_tf.HvpError, match="must be a variable"):
        ScipyOptimizerInterface(loss, var_to_bounds={"w": (1, 5)})


def test_a_subclass_with_its_own_solver(session):
    class OneStep(ScipyOptimizerInterface):
        def _minimize(self, initial_val, loss_grad_func, optimizer_kwargs, **rest):
            (value,), (slope,) = (
                rest[f"equality_{n}"][0](initial_val) for n in ("funcs", "grad_funcs")
            )
            assert (value, list(slope)) == (2, [1, -1])
            return initial_val - optimizer_kwargs["rate"] * loss_grad_func(initial_val)[1]

    class Unheard(ScipyOptimizerInterface):
        def _make_eval_func(self, *arguments):
            raise NotImplementedError

    w = variable([3.0, 1.0])
    loss = tf.reduce_sum(w**2)
    initialize()
    OneStep(loss, equalities=[w[0] - w[1]], rate=0.25).minimize()
    assert_close(session.run(w), [1.5, 0.5])
    with pytest.raises(hvp_tf.HvpError, match="_make_eval_func would never be called"):
        Unheard(loss)


def test_a_subclass_with_its_own_default_method(session):
    class Newton(ScipyOptimizerInterface):
        _DEFAULT_METHOD = "Newton-CG"

    w = variable([3.0, 1.0])
    initialize()
    Newton(tf.reduce_sum((w - 1) ** 4), options={"maxiter": 1}).minimize()
    assert_close(session.run(w), [1 + 2 * 2 / 3, 1])
