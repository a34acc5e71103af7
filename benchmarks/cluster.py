"""The bytes and time of one update on a cluster, against its rows, parameters and workers.

Real processes run in a namespace of their own, whose loopback counter sees every packet.
"""

from __future__ import annotations

import functools
import time
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.settings import print_row
from benchmarks.workloads import Workload, mlp
from hvp_tf.cli import network
from tests.distributed.processes import loopback_bytes, run

# Workers, rows on each, and the width of the two hidden layers.
CASES = [
    (2, 1000, 64),
    (2, 16000, 64),
    (2, 1000, 256),
    (2, 1000, 512),
    (3, 1000, 64),
    (4, 1000, 64),
    (4, 1000, 256),
]
UPDATES = 5


def _work(cluster: Any, rows: int, width: int) -> tuple[int, float, int, float, float]:
    workload = Workload(rows, 17, functools.partial(mlp, (width, width)), 6)
    with tf.Graph().as_default(), tf.Session() as scratch:
        values = list(workload.build(scratch).feed.values())
    with cluster.shared():
        problem = workload.build(None)
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables).build()
    feed, costs = dict(zip(problem.feed, values)), []
    with cluster.session() as session:
        start = region.params.get(session)
        for _ in range(1 + UPDATES):
            session.mean([0])
            if cluster.is_chief:
                region.params.set(start, session)
            session.mean([0])
            before = loopback_bytes(), time.perf_counter()
            report = region.step(feed, session)
            costs.append((loopback_bytes() - before[0], time.perf_counter() - before[1]))
        began = time.perf_counter()
        for _ in range(50):
            session.mean([0])
        latency = (time.perf_counter() - began) / 50
    size, seconds = np.median(costs[1:], axis=0)
    return region.params.size, size, report.iterations, seconds, latency


def main() -> None:
    if not network.can_confine():
        raise SystemExit("This needs a network namespace, to count only its own bytes.")
    print(f"TensorFlow {tf.__version__}, one server.")
    columns = (
        "Workers",
        "Rows each",
        "Parameters",
        "Bytes an update",
        "Vectors a worker",
        "Update, ms",
    )
    print_row(*columns, "Empty exchange, ms", is_header=True)
    for workers, rows, width in CASES:
        count, size, iterations, seconds, latency = run(1, workers, _work, rows, width)[0]
        assert iterations == 10
        vectors = f"{size / (4 * count * workers):.1f}"
        print_row(
            workers,
            f"{rows:,}",
            f"{count:,}",
            f"{size:,.0f}",
            vectors,
            f"{1e3 * seconds:.0f}",
            f"{1e3 * latency:.1f}",
        )


if __name__ == "__main__":
    main()
