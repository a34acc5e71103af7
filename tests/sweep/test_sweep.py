import pytest
import tensorflow.compat.v1 as tf

from tests.sweep import table
from tests.sweep.measure import differentiable_ops, measure

DOCUMENTED = table.read()
IS_DOCUMENTED_VERSION = f" {tf.__version__} |" in table.PAGE.read_text(encoding="utf-8")


def case(index, name):
    """Every repair runs each time, and an eighth of the other ops."""
    is_ours = "repaired" in DOCUMENTED.get(name, ())
    return pytest.param(name, marks=pytest.mark.thorough(not is_ours and index % 8 > 0))


@pytest.mark.parametrize("name", [case(*each) for each in enumerate(differentiable_ops())])
def test_right_or_refused(name):
    outcome = measure(name)  # This asserts that whatever is not refused is right.
    documented = DOCUMENTED.get(name, [table.ABSENT] * 2)[table.COLUMN]
    if IS_DOCUMENTED_VERSION:
        assert outcome == documented, "Run `make ops-table` if this change is meant."
    elif documented in ("right", "repaired"):
        assert "refused" not in outcome
