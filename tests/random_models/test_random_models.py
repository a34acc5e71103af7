import pytest

from tests.random_models.trial import SUBJECTS, attempt


@pytest.mark.parametrize("first", range(len(SUBJECTS)), ids=SUBJECTS)
def test_right_on_random_models(first):
    outcomes = [attempt(first + turn * len(SUBJECTS)) for turn in range(2)]
    assert "right" in outcomes
    assert "refused" not in outcomes
