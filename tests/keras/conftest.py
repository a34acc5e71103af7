import importlib

import pytest

from tests.truth import IS_TF1


@pytest.fixture(params=["keras", pytest.param("tf_keras", marks=pytest.mark.thorough)])
def keras(request):
    """Keras 3, and then tf-keras."""
    if IS_TF1:
        pytest.skip("TensorFlow 1 is not eager")
    package = importlib.import_module(request.param)
    package.utils.set_random_seed(0)
    return package
