import pytest
import tensorflow.compat.v1 as tf

from hvp_tf import compat
from tests.sweep import table
from tests.sweep.measure import differentiable_ops, has_onednn_kernel, is_repaired, measure

DOCUMENTED = table.read()
IS_DOCUMENTED_VERSION = f" {tf.__version__} |" in table.PAGE.read_text(encoding="utf-8")
# `make sweep` runs the others.
QUICK = ("Cholesky", "MaxPool3D", "SegmentMean", "Sin")
NAMES = [
    name for name in differentiable_ops() if has_onednn_kernel(name) or not compat.uses_onednn()
]


def marks_of(name):
    return [pytest.mark.thorough(name not in QUICK)] + [pytest.mark.unrepaired] * (
        not is_repaired(name)
    )


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in NAMES])
def test_right_or_refused(name):
    outcome = measure(name)  # This asserts that whatever is not refused is right.
    documented = DOCUMENTED.get(name, [table.ABSENT] * 2)[table.COLUMN]
    if IS_DOCUMENTED_VERSION and not compat.uses_onednn():
        assert outcome == documented, "Run `make ops-table` if this change is meant."
    elif documented in ("right", "repaired"):
        assert outcome in ("right", "repaired", "partly refused")
