"""The tasks of a Slurm step, by TensorFlow's resolver."""

from __future__ import annotations

import os
import subprocess
import zlib
from typing import Any

from hvp_tf.compat import tf
from hvp_tf.distributed.tasks import WORKER_JOB
from hvp_tf.errors import InputError
from hvp_tf.runtime.team import SERVER_JOB

# Below the ports that Linux gives to outgoing connections.
_PORTS = range(10_000, 30_000)


def is_in_step() -> bool:
    return "SLURM_STEP_NUM_TASKS" in os.environ


def read_step(servers: int, first_port: int) -> dict[str, Any]:
    """The arguments of `Cluster`. With no `first_port`, steps that share a node get their own."""
    count = int(os.environ["SLURM_STEP_NUM_TASKS"])
    if not 0 < servers < count:
        raise InputError(
            f"--ps_tasks is {servers}, and this Slurm step has {count} tasks. A cluster needs a "
            "server and a worker: start the script with srun, and give it more --ntasks."
        )
    step = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    first_port = first_port or _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    try:
        # It lists no more tasks on a node than GPUs, even if it is to leave them alone.
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            {SERVER_JOB: servers, WORKER_JOB: count - servers},
            port_base=first_port,
            gpus_per_node=count,
            gpus_per_task=1,
            auto_set_gpu=False,
        )
        jobs = resolver.cluster_spec().as_dict()
    except (RuntimeError, ValueError, KeyError, OSError, subprocess.SubprocessError) as error:
        raise InputError(
            f"TensorFlow cannot read this Slurm step: {error}. Before 2.2 it needs scontrol, and "
            "a step on all the job's nodes with --ntasks-per-node. Or list the hosts yourself."
        ) from None
    job, index = resolver.get_task_info()
    if {"SLURMD_NODENAME", "SLURM_LOCALID"} <= set(os.environ):
        # It deals out ranks in blocks, and to node10 before node9. Slurm need not.
        port = first_port + int(os.environ["SLURM_LOCALID"])
        job, index = _find(f"{os.environ['SLURMD_NODENAME']}:{port}", jobs)
    hosts = {f"{name}_hosts": jobs.get(name, []) for name in (SERVER_JOB, WORKER_JOB)}
    return {**hosts, "job_name": job, "task_index": index}


def _find(address: str, jobs: dict[str, list[str]]) -> tuple[str, int]:
    for job, hosts in jobs.items():
        if address in hosts:
            return job, hosts.index(address)
    raise InputError(
        f"This task is {address}, but TensorFlow finds only {jobs} in the Slurm step. Run it on "
        "all the job's nodes with --ntasks-per-node, or list the hosts yourself."
    )
