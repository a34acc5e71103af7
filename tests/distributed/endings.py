"""Runs short three-worker jobs on a loaded machine, and counts their tasks' exit statuses.

    python -m tests.distributed.endings --jobs=50

Unlike those of `processes`, these tasks end as a script does. That is when a thread which is still
inside TensorFlow aborts the process.
"""

import argparse
import collections
import os
import subprocess
import sys

import tensorflow.compat.v1 as tf

from hvp_tf import distributed
from hvp_tf.cli import network


def _work(cluster):
    if cluster.is_server:
        return cluster.serve()
    with tf.Graph().as_default():
        with cluster.shared():
            tf.train.get_or_create_global_step()
        with cluster.session() as session:
            return session.repeat(lambda step: session.mean([step]), until=2)


def _run_job():
    server, *workers = (f"127.0.0.1:{port}" for port in network.free_ports(4))
    children = []
    for job, index in [("ps", 0), ("worker", 0), ("worker", 1), ("worker", 2)]:
        children.append(os.fork())
        if not children[-1]:
            hosts = {"ps_hosts": [server], "worker_hosts": workers}
            _work(distributed.Cluster(job_name=job, task_index=index, task_timeout=30, **hosts))
            sys.exit(0)
    return [os.waitpid(child, 0)[1] for child in children]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="busy processes")
    parser.add_argument("--is_confined", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.is_confined:
        again = [sys.executable, "-m", __spec__.name, "--is_confined", *sys.argv[1:]]
        os.execv(sys.executable, network.confined(again))
    spin = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    for _ in range(options.load):
        subprocess.Popen(spin)
    statuses = collections.Counter(status for _ in range(options.jobs) for status in _run_job())
    print(f"TensorFlow {tf.__version__}: tasks by their wait status, {dict(statuses)}.")
    sys.exit(set(statuses) != {0})


if __name__ == "__main__":
    main()
