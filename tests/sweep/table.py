"""The table in docs/ops.md. `python -m tests.sweep.table` rewrites this TensorFlow's column."""

import collections
import pathlib
import re

from tests import conftest
from tests.sweep.measure import differentiable_ops, measure
from tests.truth import IS_TF1

PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs" / "ops.md"
COLUMN = 0 if IS_TF1 else 1
ABSENT = "absent"
_ORDER = ["right", "repaired", "partly refused", "gradient only", "refused", "not covered", ABSENT]
_ROW = re.compile(r"^\| ({0}) \| ({0}) \| \d+ \| (.*) \|\n".format("|".join(_ORDER)), re.MULTILINE)


def read():
    """Each op's outcome on TensorFlow 1 and on TensorFlow 2."""
    rows = _ROW.findall(PAGE.read_text(encoding="utf-8"))
    return {name: [old, new] for old, new, names in rows for name in names.split(", ")}


def _rewrite():
    measured = {name: measure(name) for name in differentiable_ops()}
    table = read()
    groups = collections.defaultdict(list)
    for name in sorted({*table, *measured}):
        outcomes = table.get(name, [ABSENT, ABSENT])
        outcomes[COLUMN] = measured.get(name, ABSENT)
        groups[tuple(outcomes)].append(name)
    ordered = sorted(groups, key=lambda pair: sorted(map(_ORDER.index, pair)))
    rows = [
        f"| {a} | {b} | {len(groups[a, b])} | {', '.join(groups[a, b])} |\n" for a, b in ordered
    ]
    PAGE.write_text(
        _ROW.sub("", PAGE.read_text(encoding="utf-8")) + "".join(rows), encoding="utf-8"
    )


if __name__ == "__main__":
    conftest.pytest_collection_finish()
    _rewrite()
