"""The arguments of `Cluster`, from flags, TF_CONFIG or Slurm."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from absl import flags

from hvp_tf.distributed import slurm
from hvp_tf.distributed.tasks import (
    EVALUATOR_JOB,
    START_TIMEOUT,
    TASK_TIMEOUT,
    WORKER_JOB,
    host_list,
)
from hvp_tf.errors import InputError
from hvp_tf.runtime.team import SERVER_JOB

_FLAGS: tuple[tuple[Any, str, Any, str], ...] = (
    (flags.DEFINE_string, "job_name", None, "This task's job: ps, worker or evaluator."),
    (flags.DEFINE_integer, "task_index", 0, "Its place in the job. Worker 0 is the chief."),
    (flags.DEFINE_string, "ps_hosts", "", "HOST:PORT of each parameter server, with commas."),
    (flags.DEFINE_string, "worker_hosts", "", "HOST:PORT of each worker, with commas."),
    (flags.DEFINE_integer, "ps_tasks", 0, "How many tasks are servers, in a Slurm step."),
    (flags.DEFINE_integer, "slurm_port", 0, "Each node's first port. 0 picks one for the step."),
    (flags.DEFINE_float, "start_timeout", START_TIMEOUT, "Seconds for all the tasks to start."),
    (flags.DEFINE_float, "task_timeout", TASK_TIMEOUT, "Seconds to wait for a lost or slow task."),
)


def define_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines the cluster's flags, but keeps any that the program has already defined."""
    for define, name, default, text in _FLAGS:
        if name not in flag_values:
            define(name, default, text, flag_values=flag_values)


def read_flags(flag_values: flags.FlagValues) -> dict[str, Any]:
    """The arguments of `Cluster`."""
    define_flags(flag_values)
    if not flag_values.is_parsed():
        _parse(flag_values)
    found = {name: flag_values[name].value for _, name, _, _ in _FLAGS}
    expected, port = found.pop("ps_tasks"), found.pop("slurm_port")
    if not (found["ps_hosts"] or found["worker_hosts"]):
        if os.environ.get("TF_CONFIG", "").strip():
            found.update(_read_tf_config(os.environ["TF_CONFIG"]))
        elif expected and slurm.is_in_step() and found["job_name"] != EVALUATOR_JOB:
            found.update(slurm.read_step(expected, port or 0))
        elif found["job_name"] not in (SERVER_JOB, EVALUATOR_JOB):
            found["job_name"] = WORKER_JOB  # The program's own flag may mean something else.
    listed = len(host_list(found["ps_hosts"]))
    if expected and expected != listed and found["job_name"] != EVALUATOR_JOB:
        raise InputError(
            f"--ps_tasks is {expected}, but --ps_hosts lists {listed} servers. List them all, "
            "start the tasks with Slurm's srun, or start a local cluster with `hvp-tf launch`."
        )
    return {**found, "task_index": found["task_index"] or 0}


def _parse(flag_values: flags.FlagValues) -> None:
    """The program has a parser of its own, or is a notebook. Its -v is then not absl's."""
    modules = flag_values.flags_by_module_dict()
    absls = [flag for name in modules if name.startswith("absl.") for flag in modules[name]]
    names = {name for flag in absls for name in (flag.name, flag.short_name) if name}
    options = [(each, re.match(r"--?([^=]*)", each)) for each in sys.argv]
    try:
        kept = [each for each, option in options if not (option and option[1] in names)]
        flag_values(kept, known_only=True)
    except flags.Error as error:
        raise InputError(f"Cannot read the command line: {error}") from None


def _in_order(hosts: Any) -> Any:
    """A job's hosts may come as a map from index to host."""
    if not isinstance(hosts, dict):
        return hosts
    by_index = {int(index): host for index, host in hosts.items()}
    if sorted(by_index) != list(range(len(hosts))):
        raise ValueError(f"all of a job's tasks must be listed, from 0 on, but it has {[*hosts]}")
    return [by_index[index] for index in range(len(hosts))]


def _read_tf_config(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
        cluster = config.get("cluster", {})
        jobs = {job: host_list(_in_order(hosts)) for job, hosts in cluster.items()}
        task = config.get("task", {})
        job, index = task.get("type", None if jobs else WORKER_JOB), int(task.get("index", 0))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            'TF_CONFIG must be JSON like {"cluster": {"ps": [...], "worker": [...]}, '
            f'"task": {{"type": "worker", "index": 0}}}}: {error}'
        ) from None
    if job == EVALUATOR_JOB:
        return {"job_name": job, "task_index": index}
    # A chief of its own job becomes worker 0.
    first = {"chief": 0, "master": 0, SERVER_JOB: 0}
    chiefs = (*jobs.get("chief", ()), *jobs.get("master", ()))
    first[WORKER_JOB] = len(chiefs)
    if job not in first or (jobs and not 0 <= index < len(jobs.get(job, ()))):
        raise InputError(
            f"TF_CONFIG's task, {job} {index}, must be a ps, worker or chief of its cluster."
        )
    workers = (*chiefs, *jobs.get(WORKER_JOB, ()))
    if not jobs.get(SERVER_JOB) and len(workers) > 1:
        raise InputError('TF_CONFIG\'s cluster has no "ps" job. Add a parameter server.')
    return {
        "ps_hosts": jobs.get(SERVER_JOB, ()),
        "worker_hosts": workers if jobs.get(SERVER_JOB) else (),
        "job_name": SERVER_JOB if job == SERVER_JOB else WORKER_JOB,
        "task_index": first[job] + index,
    }
