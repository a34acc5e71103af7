"""Who is in the cluster and which task this is, from flags or from TF_CONFIG."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from typing import Any

from absl import flags

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.team import SERVER_JOB

WORKER_JOB = "worker"
START_TIMEOUT = 600.0
TASK_TIMEOUT = 300.0

_FLAGS: tuple[tuple[Any, str, Any, str], ...] = (
    (flags.DEFINE_string, "job_name", None, "This task's job: ps or worker."),
    (flags.DEFINE_integer, "task_index", 0, "Its place in the job. Worker 0 is the chief."),
    (flags.DEFINE_string, "ps_hosts", "", "HOST:PORT of each parameter server, with commas."),
    (flags.DEFINE_string, "worker_hosts", "", "HOST:PORT of each worker, with commas."),
    (flags.DEFINE_integer, "ps_tasks", 0, "If not 0, how many servers --ps_hosts must list."),
    (flags.DEFINE_float, "start_timeout", START_TIMEOUT, "Seconds for all the tasks to start."),
    (flags.DEFINE_float, "task_timeout", TASK_TIMEOUT, "Seconds to wait for a lost or slow task."),
)
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})")


@dataclasses.dataclass(frozen=True)
class Tasks:
    """With no hosts, there is one worker: this process."""

    ps_hosts: tuple[str, ...]
    worker_hosts: tuple[str, ...]
    job_name: str
    task_index: int
    start_timeout: float
    task_timeout: float

    @property
    def num_workers(self) -> int:
        return len(self.worker_hosts) or 1

    @property
    def device(self) -> str:
        return f"/job:{self.job_name}/task:{self.task_index}" if self.ps_hosts else ""

    def check(self) -> None:
        check_count(self.task_index, "--task_index")
        for name in ("start_timeout", "task_timeout"):
            check_number(getattr(self, name), f"--{name}", positive=True)
        self._check_hosts()
        if self.job_name not in (SERVER_JOB, WORKER_JOB):
            raise InputError(f"--job_name must be ps or worker, got {self.job_name!r}.")
        count = len(self.ps_hosts) if self.job_name == SERVER_JOB else self.num_workers
        if self.task_index >= count:
            listed = len(getattr(self, f"{self.job_name}_hosts"))
            raise InputError(
                f"--job_name={self.job_name} --task_index={self.task_index} is not in the "
                f"cluster: --{self.job_name}_hosts lists {listed} hosts, numbered from 0."
            )

    def _check_hosts(self) -> None:
        everyone = [*self.ps_hosts, *self.worker_hosts]
        for flag, hosts in (("--ps_hosts", self.ps_hosts), ("--worker_hosts", self.worker_hosts)):
            if everyone and not hosts:
                raise InputError(f"{flag} is empty. A cluster needs a server and a worker.")
            for host in hosts:
                match = _ADDRESS.fullmatch(host)
                if not (match and 0 < int(match[2]) < 2**16):
                    raise InputError(f"{flag} has {host!r}. Write HOST:PORT, such as node1:2222.")
                if everyone.count(host) > 1:
                    raise InputError(f"{flag} has {host}, which is given to two tasks.")


def define_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines the cluster's flags. One that the program has defined already is used as it is."""
    for define, name, default, text in _FLAGS:
        if name not in flag_values:
            define(name, default, text, flag_values=flag_values)


def read_flags(flag_values: flags.FlagValues) -> dict[str, Any]:
    """The arguments of `Cluster`."""
    define_flags(flag_values)
    if not flag_values.is_parsed():
        flag_values(sys.argv, known_only=True)  # Notebooks have arguments of their own.
    found = {name: flag_values[name].value for _, name, _, _ in _FLAGS}
    if not (found["ps_hosts"] or found["worker_hosts"]):
        if os.environ.get("TF_CONFIG", "").strip():
            found.update(_read_tf_config(os.environ["TF_CONFIG"]))
        elif found["job_name"] != SERVER_JOB:  # The program's own flag may mean something else.
            found["job_name"] = WORKER_JOB
    expected, listed = found.pop("ps_tasks"), len(host_list(found["ps_hosts"]))
    if expected and expected != listed:
        raise InputError(
            f"--ps_tasks is {expected}, but --ps_hosts lists {listed} servers. List them all, or "
            "start a local cluster with `hvp-tf launch`."
        )
    return {**found, "task_index": found["task_index"] or 0}


def host_list(hosts: Any) -> tuple[str, ...]:
    if isinstance(hosts, str):
        hosts = hosts.split(",") if hosts.strip() else ()
    return tuple(str(host).strip() for host in hosts or ())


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
