"""Every operator, against dense float64 truth and the laws of a symmetric matrix."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy.sparse.linalg import eigsh

import hvp_tf
from tests import truth
from tests.models import MODELS, embedding, mlp
from tests.truth import IS_TF1, assert_close, initialize, normal, variable

OPERATORS = {
    "hessian": lambda loss, params, outputs, **k: hvp_tf.Hessian(loss, params, **k),
    "fisher": lambda loss, params, outputs, **k: hvp_tf.Fisher(loss, params, **k),
    "differences": lambda loss, params, outputs, **k: hvp_tf.FiniteDifference(loss, params, **k),
    "gauss_newton": lambda loss, params, outputs, **k: hvp_tf.GaussNewton(
        loss, params, outputs=outputs, **k
    ),
}


@pytest.fixture(params=OPERATORS)
def make(request):
    return OPERATORS[request.param]


@pytest.fixture
def operator(make, session):
    outputs, head = mlp()
    operator = make(head(outputs), tf.trainable_variables(), outputs, damping=0.25)
    initialize()
    return operator


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "variable_kind"),
    [*((model, None) for model in MODELS), (embedding, "resource" if IS_TF1 else "ref")],
    indirect=["variable_kind"],
)
def test_dense_matrices(model, variable_kind, session):
    outputs, head = model()
    loss, variables = head(outputs), tf.trainable_variables()
    fed_outputs = tf.placeholder(tf.float64, outputs.shape)
    fed_loss = head(fed_outputs)
    initialize()
    point, present = truth.values_of(variables), session.run(outputs)
    hessian = truth.hessian(truth.as_function(loss, variables), point)
    jacobian = truth.jacobian(truth.as_function(outputs, variables), point)
    head_hessian = truth.hessian(
        lambda z: session.run(fed_loss, {fed_outputs: z.reshape(present.shape)}), present.ravel()
    )
    gauss_newton = jacobian.T @ head_hessian @ jacobian
    assert np.abs(hessian - gauss_newton).max() > 1e-3

    for name, make in OPERATORS.items():
        dense = session.run(make(loss, variables, outputs).matmat(np.eye(len(point))))
        assert_close(dense, gauss_newton if name == "gauss_newton" else hessian)
    gradient = truth.jacobian(truth.as_function(loss, variables), point)[0]
    assert_close(session.run(hvp_tf.flat_gradient(loss, variables)), gradient, 1e-8)


def test_symmetric_linear_and_consistent(operator, session):
    size = operator.shape[0]
    vector, columns = tf.placeholder(tf.float64), tf.placeholder(tf.float64, [size, None])
    product, bound = operator.matvec(vector), operator.bind()
    for seed in range(4):
        u, v = normal(2, size, seed=seed)
        au, av, mixed = (session.run(product, {vector: x}) for x in (u, v, 3 * u - 1e-3 * v))
        assert u @ av == pytest.approx(v @ au, rel=1e-6)
        assert_close(mixed, 3 * au - 1e-3 * av)
        assert_close(bound @ u, au, 1e-12)
    both = session.run(operator.matmat(columns), {columns: np.stack([u, v], axis=1)})
    assert_close(both, np.stack([au, av], axis=1), 1e-12)
    assert not session.run(product, {vector: np.zeros(size)}).any()


def test_block_and_damping(make, operator, session):
    dense = operator.bind() @ np.eye(operator.shape[0])
    first, _, _, last = operator.params.variables
    indices = [12, 13, 14, 0, 1, 2, 3]
    block = operator.block([last, first])
    assert_close(session.run(block.matmat(np.eye(7))), dense[np.ix_(indices, indices)])

    w = variable([1.0, 2.0])
    outputs, damping = 3 * w, tf.placeholder(tf.float32, [])
    damped = make(tf.reduce_sum(outputs**2), [w], outputs, damping=damping)
    initialize()
    assert_close(damped.bind({damping: 2}) @ [1, -1], [20, -20])
    with pytest.raises(hvp_tf.HvpError, match="not one of the operator's"):
        damped.block([first])


def test_product_of_a_product(operator, session):
    dense, v = operator.bind() @ np.eye(operator.shape[0]), normal(operator.shape[0])
    assert_close(session.run(operator.matvec(operator.matvec(v))), dense @ dense @ v)
    theta = operator.params.flatten(operator.params.variables)
    assert_close(session.run(operator.matvec(theta)), dense @ operator.params.get())


def test_bound_operator_keeps_its_parameters(operator):
    block = operator.block(operator.params.variables[:1])
    dense = operator.bind() @ np.eye(operator.shape[0])
    bound, bound_block = operator.bind(), block.bind()
    operator.params.set(operator.params.get() + 1)
    assert_close(eigsh(bound, k=1, which="LA")[0], np.linalg.eigvalsh(dense)[-1:])
    assert_close(bound_block @ np.eye(4), dense[:4, :4])
    assert np.abs(operator.bind() @ np.eye(operator.shape[0]) - dense).max() > 1e-2


def test_other_graph_then_finalized_and_monitored(make):
    with tf.Graph().as_default() as graph:
        w = variable([1.0, 2.0])
        outputs = 2 * w
        loss = tf.reduce_sum(outputs**4)
    with tf.Graph().as_default() as bystander:
        operator = make(loss, [w], outputs).build()
        late = make(loss, [w], outputs)
        product = operator.matvec([1.0, 0.5])
    assert not bystander.get_operations()
    with graph.as_default(), tf.train.MonitoredSession() as session:
        assert_close(session.run(product), [192, 384])
        assert_close(operator.bind(session=session) @ [1.0, 0.5], [192, 384])
        with pytest.raises(hvp_tf.HvpError, match=r"finalized.*\.build\(\)"):
            late.bind(session=session)


@pytest.mark.parametrize("make", ["fisher"], indirect=True)
def test_products_inside_the_users_loop(operator, control_flow, session):
    dense, v = operator.bind() @ np.eye(operator.shape[0]), normal(operator.shape[0])
    fresh = operator.block(operator.params)
    _, cubed = tf.while_loop(
        lambda i, _: i < 3, lambda i, x: (i + 1, fresh.matvec(x)), (0, tf.constant(v))
    )
    assert_close(session.run(cubed), dense @ dense @ dense @ v)
    assert_close(session.run(fresh.matvec(v)), dense @ v)


def test_gauss_newton_keeps_the_curvature_of_weight_decay(session):
    w = variable([1.0, 2.0])
    outputs = w**2
    loss = tf.reduce_sum(outputs**2) / 2 + 5 * tf.nn.l2_loss(w)
    initialize()
    operator = hvp_tf.GaussNewton(loss, [w], outputs={"mean": outputs})
    assert_close(operator.bind() @ np.eye(2), np.diag([4 + 5, 16 + 5]))


def test_gauss_newton_on_outputs_computed_from_each_other(session):
    w = variable(2.0)
    first = w**2
    second = first**2
    operator = hvp_tf.GaussNewton((first**2 + second**2) / 2, [w], outputs=[first, second])
    initialize()
    assert_close(operator.bind() @ [1.0], [4**2 + 32**2])


def test_gauss_newton_on_residual_norms(session):
    w = variable([3.0, 4.0])
    length = tf.norm(w)
    operator = hvp_tf.GaussNewton(tf.square(length) / 2, [w], outputs=length)
    initialize()
    assert_close(operator.bind() @ np.eye(2), np.outer([0.6, 0.8], [0.6, 0.8]))


def test_bad_arguments(session):
    w = variable([1.0, 2.0])
    loss = tf.reduce_sum(tf.exp(w))
    operator = hvp_tf.Hessian(loss, [w])
    with tf.Graph().as_default():
        foreign = tf.constant(1.0)
    for call, message in [
        (lambda: hvp_tf.Hessian(2 * w, [w]), "must be one number"),
        (lambda: hvp_tf.Hessian(1.0, [w]), "must be a graph tensor"),
        (lambda: hvp_tf.Hessian(foreign, [w]), "not in the variables' graph"),
        (lambda: hvp_tf.Hessian(loss, [w], damping=-1), "damping must be finite and 0 or more"),
        (lambda: hvp_tf.FiniteDifference(loss, [w], step=0), "step must be finite and above 0"),
        (lambda: hvp_tf.GaussNewton(loss, [w], outputs=[]), "outputs is empty"),
        (lambda: hvp_tf.GaussNewton(loss, [w], outputs=2 * w).build(), "not computed from"),
        (lambda: operator.matvec([1.0, 2.0, 3.0]), r"shape \(2,\), but has \(3,\)"),
        (lambda: operator.matvec(tf.ones(2, tf.float32)), "must be float64"),
        (lambda: operator.matmat(np.ones((3, 2))), r"shape \(2, None\)"),
    ]:
        with pytest.raises(hvp_tf.HvpError, match=message):
            call()
