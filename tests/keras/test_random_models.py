import pytest

from tests.eager.support import needs_eager
from tests.keras.random_models import verdict


@needs_eager
@pytest.mark.parametrize("seed", [0, 3, 21, 60])
def test_right_on_a_random_model(seed):
    assert verdict(seed) == "right"
