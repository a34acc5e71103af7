import numpy as np
import pytest
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    order = np.random.RandomState(0).permutation(len(data.target))
    return data.data[order] / 16, data.target[order]
