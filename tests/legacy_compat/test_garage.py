"""What garage's and rllab's callers rely on, and the bugs that we do not inherit."""

import pickle

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.garage_peer import Target
from hvp_tf import Reason, Route
from legacy_compat import garage, rllab
from tests.policies import trpo_problem
from tests.truth import assert_close, initialize, normal, variable

# An optimizer as format 1 wrote it. Later releases must open these very bytes.
FORMAT_1 = (
    b"ccopy_reg\n_reconstructor\np0\n(clegacy_compat.garage\nConjugateGradientOptimize"
    b"r\np1\nc__builtin__\nobject\np2\nNtp3\nRp4\n(dp5\nV_cg_iters\np6\nI10\nsV_reg_coeff\np7\n"
    b"F1.0\nsV_subsample_factor\np8\nF1.0\nsV_backtrack_ratio\np9\nF0.8\nsV_max_backtrack"
    b"s\np10\nI15\nsV_accept_violation\np11\nI00\nsV_hvp_approach\np12\ng0\n(clegacy_compat"
    b".garage\nPearlmutterHVP\np13\ng2\nNtp14\nRp15\n(dp16\nV_num_slices\np17\nI1\nsV_target"
    b"\np18\nNsg7\nNsV_hvp_fun\np19\nNsV_format\np20\nI1\nsbsg17\nI1\nsV_constraint_name\np21"
    b"\nVconstraint\np22\nsV_problem\np23\nNsg18\nNsV_opt_fun\np24\nNsV_max_constraint_val"
    b"\np25\nNsVlast_report\np26\nNsg20\nI1\nsb."
)


class Bowl:
    """Loss −Σθ under the constraint mean(x)·Σθ²/2 ≤ 0.01."""

    def __init__(self, start=(0.0, 0.0)):
        self.theta, self.x = variable(start, np.float32), tf.placeholder(tf.float32, [None])
        self.loss = -tf.reduce_sum(self.theta)
        self.constraint = tf.reduce_mean(self.x) * tf.reduce_sum((self.theta - start) ** 2) / 2
        self.target = Target([self.theta])

    def step(self, optimizer):
        optimizer.update_opt(self.loss, self.target, (self.constraint, 0.01), [self.x])
        initialize()
        optimizer.optimize([np.ones(4)])
        return self.target.get_param_values()


@pytest.fixture
def bowl(session):
    return Bowl()


def test_the_preconditioner_makes_one_iteration_enough(session):
    theta, steepness = variable([0.0, 0.0]), np.array([1, 100])
    constraint = tf.reduce_sum(steepness * theta**2) / 2
    optimizer = garage.ConjugateGradientOptimizer(1, 0.0, preconditioner="kfac")
    optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.update_opt(-tf.reduce_sum(theta), Target([theta]), (constraint, 0.01), [])
    initialize()
    optimizer.optimize([])
    assert_close(session.run(theta), np.sqrt(0.02 / 1.01) / steepness, 1e-2)
    with pytest.raises(hvp_tf.HvpError, match="default hvp_approach"):
        garage.ConjugateGradientOptimizer(
            hvp_approach=garage.FiniteDifferenceHVP(), preconditioner="kfac"
        )


def test_spellings():
    assert (
        garage.PearlmutterHvp
        is garage.PerlmutterHvp
        is rllab.PerlmutterHvp
        is garage.PearlmutterHVP
    )
    assert rllab.lazydict is garage.LazyDict
    assert garage.FiniteDifferenceHvp(1e-5, True, 3)._num_slices == 3
    assert rllab.FiniteDifferenceHvp(1e-5, True, 3)._num_slices == 1
    for module, expected in [(garage, True), (rllab, False)]:
        optimizer = module.ConjugateGradientOptimizer(10, 1e-5, 1.0, 0.8, 15, True)
        assert optimizer._accept_violation is expected


def test_rllabs_target_is_asked_for_its_trainable_variables(bowl, caplog):
    frozen = variable([5.0], np.float32)

    class Tagged:
        def _view(self, trainable=False):
            return Target([bowl.theta] if trainable else [bowl.theta, frozen])

        def get_params(self, **tags):
            return self._view(**tags).get_params()

        def set_param_values(self, flat, **tags):
            self._view(**tags).set_param_values(flat)

        def flat_to_params(self, flat, **tags):
            return self._view(**tags).flat_to_params(flat)

    for approach in (None, rllab.FiniteDifferenceHvp()):
        optimizer = rllab.ConjugateGradientOptimizer(hvp_approach=approach)
        optimizer.update_opt(
            bowl.loss * frozen, Tagged(), (bowl.constraint, 0.01), [bowl.x], None, "mean kl"
        )
        initialize()
        with caplog.at_level("INFO"):
            optimizer.optimize([np.ones(4)])
        assert_close(Target([bowl.theta, frozen]).get_param_values(), [0.1, 0.1, 5], 1e-5)
        assert "'mean kl'" in caplog.text


@pytest.mark.parametrize(
    ("method", "attribute", "key"),
    [
        ("update_opt", "opt_fun", "f_Hx_plain"),
        ("update_hvp", "_hvp_fun", "f_hx_plain"),
        ("update_hvp", "_opt_fun", "f_Hx_plain"),
    ],
)
def test_subclass_with_its_own_product(method, attribute, key, bowl):
    def set_up(self, f, target, inputs, reg_coeff, name=None):
        self.target, self.reg_coeff = target, reg_coeff
        setattr(self, attribute, garage.LazyDict(**{key: lambda: lambda x, v: v * [1, 100]}))

    approach = type("Own", (garage.PearlmutterHVP,), {method: set_up})()
    optimizer = garage.ConjugateGradientOptimizer(reg_coeff=0, hvp_approach=approach)
    step = bowl.step(optimizer)
    assert step[0] / step[1] == pytest.approx(100, rel=1e-5)
    assert optimizer.last_report.route is Route.CALLBACK


def test_lazy_functions_are_reachable(bowl):
    optimizer, approach = garage.ConjugateGradientOptimizer(), garage.PearlmutterHVP()
    bowl.step(optimizer)
    approach.update_opt(bowl.constraint, bowl.target, [bowl.x], 5.0)
    assert approach.opt_fun["f_Hx_plain"]([3], [1, 2]).tolist() == [3, 6]
    assert approach.build_eval(np.array([[3.0]]))([1, 2]).tolist() == [8, 16]
    assert optimizer._opt_fun["f_grad"]([1]).tolist() == [-1, -1]


@pytest.mark.slow
def test_recurrent_policy_with_the_default_product(session):
    problem = trpo_problem(recurrent=True)
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables, cg_iterations=3)
    start, expected = region.params.get(), region.propose(problem.feed)
    optimizer = garage.ConjugateGradientOptimizer(3, 0.01)
    optimizer.update_opt(problem.loss, Target(problem.variables), (problem.kl, 0.01), problem.feed)
    optimizer.optimize(problem.feed.values())
    assert_close(start - region.params.get(), 0.8**optimizer.last_report.backtracks * expected)


@pytest.mark.parametrize("module", [garage, rllab])
def test_pickles_before_and_after_use(module, bowl, session):
    optimizer = module.ConjugateGradientOptimizer(
        reg_coeff=1.0, hvp_approach=module.FiniteDifferenceHvp()
    )
    before, expected = pickle.dumps(optimizer), bowl.step(optimizer)
    for data in (before, pickle.dumps(optimizer)):
        assert b"legacy_compat._" not in data
        copy = pickle.loads(data)
        with pytest.raises(hvp_tf.HvpError, match="Call update_opt first"):
            copy.optimize([np.ones(4)])
        assert_close(bowl.step(copy), expected, 0)
    assert optimizer.loss([np.ones(4)]) == -expected.sum()


def test_format_1_opens(bowl):
    assert_close(bowl.step(pickle.loads(FORMAT_1)), [np.sqrt(0.005)] * 2, 1e-5)


def test_works_in_a_finalized_graph_after_build(bowl, session):
    for approach in (None, garage.FiniteDifferenceHVP()):
        optimizer = garage.ConjugateGradientOptimizer(hvp_approach=approach)
        optimizer.update_opt(bowl.loss, bowl.target, (bowl.constraint, 0.01), [bowl.x])
        initialize()
        optimizer.build()
        count = len(session.graph.get_operations())
        optimizer.optimize([np.ones(4)])
        assert (optimizer.last_report.accepted, len(session.graph.get_operations())) == (
            True,
            count,
        )


def test_differences_move_float32_weights_but_never_the_live_ones(session):
    theta, seen = variable([3.0, -7.0], np.float32), []
    spy = tf.py_func(
        lambda: seen.append(session.run(theta).tolist()) or np.float32(1), [], tf.float32
    )
    target = Target([theta])
    target.set_param_values = None
    initialize()
    for options in ({}, {"base_eps": 1e-5}, {"symmetric": False}):
        approach = garage.FiniteDifferenceHVP(**options)
        approach.update_hvp(tf.reshape(spy, []) * tf.reduce_sum(theta**3), target, [], 0)
        assert_close(approach.build_eval([])([1, 1]), [18, -42], 1e-4)
    assert seen == [[3, -7]] * 3


def test_a_large_base_eps_is_a_large_central_step(session):
    theta, approach = variable([2.0]), garage.FiniteDifferenceHVP(base_eps=1)
    approach.update_hvp(theta**4 / 4, Target([theta]), [], 0)
    initialize()
    assert_close(approach.build_eval([])([3]), [3 * (12 + 1.5**2)])


@pytest.mark.parametrize("approach", [garage.PearlmutterHVP, garage.FiniteDifferenceHVP])
def test_extra_inputs_are_not_sliced_and_may_be_a_list(approach, bowl):
    gains = tf.placeholder(tf.float32, [3])
    optimizer = garage.ConjugateGradientOptimizer(
        subsample_factor=0.5, hvp_approach=approach(2), num_slices=2
    )
    constraint = tf.reduce_sum(gains) * bowl.constraint
    optimizer.update_opt(bowl.loss, bowl.target, (constraint, 0.01), [bowl.x], [gains])
    initialize()
    optimizer.optimize([[1.0] * 8], [[1, 1, 2]])
    assert_close(bowl.target.get_param_values(), [0.05, 0.05], 1e-5)
    assert optimizer.constraint_val([[1.0] * 8], [[1, 1, 2]]) == pytest.approx(0.01, rel=1e-4)


def test_scalar_variable(session):
    assert_close(Bowl(0.0).step(garage.ConjugateGradientOptimizer()), [np.sqrt(0.02)], 1e-5)


@pytest.mark.parametrize(
    ("loss", "options", "reason"),
    [
        (lambda t: t * t, {}, Reason.ZERO_GRADIENT),
        (lambda t: -t, {"max_backtracks": 0}, Reason.NO_IMPROVEMENT),
        (lambda t: t * np.nan, {"accept_violation": True}, Reason.NOT_FINITE),
        (lambda t: t + t**2.5, {"accept_violation": True}, Reason.NOT_FINITE),
    ],
)
def test_rejections_are_logged_and_write_nothing(loss, options, reason, bowl, caplog):
    bowl.loss = tf.reduce_sum(loss(bowl.theta))
    optimizer = garage.ConjugateGradientOptimizer(**options)
    assert bowl.step(optimizer).tolist() == [0, 0]
    assert (optimizer.last_report.accepted, optimizer.last_report.reason) == (False, reason)
    assert reason.value in caplog.text


def test_surplus_and_unequal_inputs_raise(bowl):
    optimizer = garage.ConjugateGradientOptimizer()
    bowl.step(optimizer)
    for call in (
        optimizer.optimize,
        optimizer.loss,
        lambda v: garage.compile_function([bowl.x], bowl.x)(*v),
    ):
        with pytest.raises(hvp_tf.HvpError, match=r"Expected 1 .*got 2"):
            call([[1.0], [2.0]])
    with pytest.raises(hvp_tf.HvpError, match=r"same number of rows.*\[2, 3\]"):
        garage.sliced_fun(np.add, 2)([[1, 2], [1, 2, 3]])


def test_cg():
    root, b, seen = normal(4, 4), normal(4, seed=1), []
    matrix, kept = root @ root.T + np.eye(4), b.copy()
    expected = np.linalg.solve(matrix, b)
    assert_close(garage._cg(matrix.dot, b), expected)
    parts = rllab.cg(
        lambda xs: np.split(matrix @ np.concatenate(xs), [1]), np.split(b, [1]), 4, seen.append
    )
    assert_close(np.concatenate(parts), expected)
    assert (len(seen), seen[0][1].tolist(), b.tolist()) == (5, [0, 0, 0], kept.tolist())
    assert garage.cg(matrix.dot, np.zeros(4)).tolist() == [0] * 4
    assert garage.cg(lambda v: -2 * v, [1, 3]).tolist() == [-0.5, -1.5]
    assert garage.cg(lambda v: 2.0 * v.astype(float), np.float32([1e-8])).dtype == np.float32
    assert np.isnan(garage.cg(lambda v: v * np.nan, b)).all()
    loose = garage.cg(matrix.dot, 100 * b, 10, 100.0**2)
    assert 1e-3 < np.sum((matrix @ loose - 100 * b) ** 2) < 100.0**2


def test_cg_verbose(capsys):
    rllab.cg(lambda v: 2 * v, np.array([3.0]), verbose=True)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["0", "9", "0"],
        ["1", "0", "1.5"],
    ]


def test_sliced_fun():
    sizes = []

    def means(x, shift):
        sizes.append(len(x))
        return np.mean(x) + shift, np.mean(x**2)

    assert garage._sliced_fn(means, 2)([np.arange(1, 6)], (10,)) == (13, 11)
    assert sizes == [2, 2, 1]


def test_lazy_dict():
    calls = []
    lazy = garage.LazyDict(a=lambda: calls.append(1) or "first")
    assert (lazy.get("b", 3), calls) == (3, [])
    assert (lazy["a"], lazy.get("a"), calls) == ("first", "first", [1])
    lazy["a"] = lambda: "second"
    assert lazy["a"] == "second"


def test_tensor_helpers(session):
    source, target = (
        [variable(4.0), variable([[8.0, 12.0]])],
        [variable(0.0), variable([[0.0, 0.0]])],
    )
    flat = garage.flatten_tensor_variables(target)
    copies, blends = garage.get_target_ops(source, target, tau=0.25)
    initialize()
    session.run(blends)
    assert session.run(flat).tolist() == [1, 2, 3]
    session.run(copies)
    parts = session.run(garage.unflatten_tensor_variables(flat, [(), (1, 2)], target))
    assert [part.tolist() for part in parts] == [4, [[8, 12]]]
    like = garage.new_tensor_like("like", target[1])
    assert (like.shape.as_list(), like.dtype) == ([None, None], tf.float64)
    with pytest.raises(hvp_tf.HvpError, match="shapes"):
        garage.get_target_ops(source, target[::-1])
