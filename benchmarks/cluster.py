"""The time and bytes of one update on a cluster, beside one process's on all the same rows.

Real processes run in a namespace of their own, whose loopback counter sees every packet. The chief
also plays the one process, in turns with the cluster, while the other tasks wait.
"""

from __future__ import annotations

import argparse
import functools
import os
import time
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

import hvp_tf
from benchmarks.settings import print_row
from benchmarks.workloads import Workload, mlp
from hvp_tf.cli import network
from hvp_tf.cli.tasks import threads_each
from tests.distributed.processes import loopback_bytes, run

# Servers, workers, rows in all, and the width of the two hidden layers.
CASES = [
    (1, 2, 20000, 64),
    (1, 4, 20000, 64),
    (1, 8, 20000, 64),
    (1, 2, 2000, 64),
    (1, 2, 20000, 256),
    (1, 2, 2000, 512),
    (2, 2, 2000, 512),
]
UPDATES = 15
EXCHANGES = 100


def _update(problem: Any, feed: dict[Any, Any]) -> tuple[Any, Callable[[Any], Any]]:
    region = hvp_tf.TrustRegion(problem.loss, problem.kl, problem.variables).build()
    return region.params, functools.partial(region.step, feed)


def _cost(update: Callable[[Any], Any], session: Any) -> tuple[float, int]:
    seconds, size = time.perf_counter(), loopback_bytes()
    report = update(session)
    assert report.accepted
    assert report.iterations == 10
    return time.perf_counter() - seconds, loopback_bytes() - size


def _work(cluster: Any, rows: int, width: int, threads: int) -> list[str]:
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"  # The one process keeps all the cores.
    workload = Workload(rows, 17, functools.partial(mlp, (width, width)), 6)
    with tf.Graph().as_default():
        own_session = tf.Session()
        whole = workload.build(own_session)
        own_params, own_update = _update(whole, whole.feed)
    start = own_params.get(own_session)
    with cluster.shared():
        problem = workload.build(None)
    shards = (v[cluster.task_index :: cluster.num_workers].copy() for v in whole.feed.values())
    params, update = _update(problem, dict(zip(problem.feed, shards)))
    alone, together = [], []
    config = tf.ConfigProto(intra_op_parallelism_threads=threads)
    with cluster.session(config=config) as session:
        for _ in range(1 + UPDATES):
            if cluster.is_chief:
                own_params.set(start, own_session)
                alone.append(_cost(own_update, own_session)[0])
                params.set(start, session)
            session.mean([0])
            together.append(_cost(update, session))
        began = time.perf_counter()
        for _ in range(EXCHANGES):
            session.mean([0])
        latency = (time.perf_counter() - began) / EXCHANGES
    if not cluster.is_chief:
        return []
    seconds, size = np.median(together[1:], axis=0)
    ratio = np.median(np.array(together)[1:, 0] / alone[1:])
    times = (f"{1e3 * each:.0f}" for each in (np.median(alone[1:]), seconds))
    return [f"{params.size:,}", *times, f"{ratio:.2f}", f"{1e3 * latency:.1f}", f"{size / 1e6:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many to run")
    parser.add_argument(
        "--all_threads", action="store_true", help="do not divide the cores, as hvp-tf launch does"
    )
    options = parser.parse_args()
    if not network.can_confine():
        raise SystemExit("This needs a network namespace, to count only its own bytes.")
    print(f"TensorFlow {tf.__version__}.")
    print_row(
        *("Servers", "Workers", "Rows in all", "Parameters", "One process, ms", "Cluster, ms"),
        *("Ratio", "Empty exchange, ms", "MB an update"),
        is_header=True,
    )
    for servers, workers, rows, width in CASES[: options.cases]:
        threads = 0 if options.all_threads else threads_each(workers)
        print_row(
            servers, workers, f"{rows:,}", *run(servers, workers, _work, rows, width, threads)[0]
        )


if __name__ == "__main__":
    main()
