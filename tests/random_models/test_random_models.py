import pytest

from tests.random_models.layers import Layer
from tests.random_models.model import Model
from tests.random_models.trial import attempt

DENSE, LINEAR = Layer("dense"), Layer("linear", 1, 3)
# Quick models that have no kink, one for each subject, and a shortcut that each takes.
SEEDS = {
    "flat_gradient": (169, None),
    "Hessian": (1, "pinned"),
    "GaussNewton": (28, "tiled"),
    "Fisher": (3, "collapsed"),
    "FiniteDifference": (4, None),
    "EmpiricalFisher": (57, "pinned"),
    "Jacobian": (6, None),
    "TrustRegion": (2, "joined"),
}


@pytest.mark.parametrize("subject", SEEDS)
def test_right_on_a_random_model(subject):
    seed, shortcut = SEEDS[subject]
    model = Model(seed, meets_plain_route=True)
    outcome, taken = attempt(model)
    assert (model.subject, outcome) == (subject, "right")
    assert shortcut is None or shortcut in taken


@pytest.mark.thorough
def test_a_compiled_loop_agrees_with_the_plain_route():
    layers = [DENSE, Layer("recurrent", inner=[Layer("context as gate"), DENSE])]
    outcome, taken = attempt(Model(1, layers=layers, trips=2, meets_plain_route=True))
    assert outcome == "right"
    assert taken >= {"opened", "compiled"}


@pytest.mark.thorough
@pytest.mark.parametrize(("subject", "inner"), [("Hessian", "some rows"), ("Fisher", "whitened")])
def test_second_derivatives_that_lose_their_shapes_in_a_loop(subject, inner):
    layers = [DENSE, Layer("while", inner=[Layer(inner)]), LINEAR]
    sizes = {"rows": [1], "knows_rows": True, "trips": 0}
    model = Model(1, subject=subject, layers=layers, is_v2=subject == "Fisher", **sizes)
    assert attempt(model)[0] == "right"
