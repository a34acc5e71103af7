import pytest

from tests.random_models.trial import SUBJECTS, attempt


@pytest.mark.parametrize("seed", range(len(SUBJECTS)), ids=SUBJECTS)
def test_right_on_a_random_model(seed):
    assert attempt(seed) == "right"
