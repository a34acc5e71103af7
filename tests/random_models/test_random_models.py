import pytest

from tests.random_models.trial import SUBJECTS, attempt

# Seeds at which the model has no kink, one for each subject.
SEEDS = [0, 1, 2, 3, 4, 5, 6, 15]


@pytest.mark.parametrize("seed", SEEDS, ids=SUBJECTS)
def test_right_on_a_random_model(seed):
    assert attempt(seed) == "right"


@pytest.mark.thorough
@pytest.mark.parametrize("seed", [257, 1467], ids=["lookup", "cholesky"])
def test_second_derivatives_that_lose_their_shapes_in_a_loop(seed):
    assert attempt(seed) == "right"
