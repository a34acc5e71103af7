"""Tries many random models: `python -m tests.random_models --count=1000`."""

import argparse
import collections
import sys
import traceback

from tests import conftest
from tests.random_models.trial import attempt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1000)
options = parser.parse_args()

conftest.pytest_collection_finish()
outcomes = collections.Counter()
for seed in range(options.first, options.first + options.count):
    try:
        outcome = attempt(seed)
    except Exception:
        outcome = "FAULT"
        print(f"Seed {seed}: FAULT\n{traceback.format_exc(-3)}", flush=True)
    outcomes[outcome] += 1
print(dict(outcomes))
sys.exit("FAULT" in outcomes)
