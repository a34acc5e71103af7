"""Tries many random models: `python -m tests.random_models --count=1000`."""

import argparse
import collections
import gc
import sys
import traceback

from tests import conftest
from tests.random_models.model import Model
from tests.random_models.trial import attempt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1000)
options = parser.parse_args()

conftest.pytest_collection_finish()
outcomes, shortcuts = collections.Counter(), collections.Counter()
for seed in range(options.first, options.first + options.count):
    try:
        outcome, taken = attempt(Model(seed))
        shortcuts.update(taken)
    except Exception:
        outcome = "FAULT"
        print(f"Seed {seed}: FAULT\n{Model(seed)}\n{traceback.format_exc(-3)}", flush=True)
    outcomes[outcome] += 1
    gc.collect()  # A graph is full of cycles, and holds far more memory than Python sees.
print(dict(outcomes), dict(shortcuts))
sys.exit("FAULT" in outcomes)
