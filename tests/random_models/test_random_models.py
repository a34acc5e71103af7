import pytest

from tests.random_models.trial import SUBJECTS, attempt


@pytest.mark.parametrize("seed", range(len(SUBJECTS)), ids=SUBJECTS)
def test_right_on_a_random_model(seed):
    assert attempt(seed) == "right"


# A Cholesky factor's gradient in a loop.
@pytest.mark.thorough
@pytest.mark.parametrize("seed", [1467])
def test_right_on_harder_ones(seed):
    assert attempt(seed) == "right"
