import pytest


@pytest.fixture(autouse=True)
def _tuned(tuned_at_once):
    """These tests are about the tuned products. The other folders' start on the draft."""
