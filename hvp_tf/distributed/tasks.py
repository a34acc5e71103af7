"""Who is in the cluster, and which task this is."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.team import SERVER_JOB

WORKER_JOB, EVALUATOR_JOB = "worker", "evaluator"
START_TIMEOUT = 600.0
TASK_TIMEOUT = 300.0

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

    @property
    def is_chief(self) -> bool:
        return self.job_name == WORKER_JOB and self.task_index == 0

    @property
    def hosts(self) -> str:
        """What all the tasks of a job agree on."""
        return f"--ps_hosts={','.join(self.ps_hosts)} --worker_hosts={','.join(self.worker_hosts)}"

    def check(self) -> None:
        check_count(self.task_index, "--task_index")
        for name in ("start_timeout", "task_timeout"):
            check_number(getattr(self, name), f"--{name}", positive=True)
        self._check_hosts()
        if self.job_name == EVALUATOR_JOB:
            return
        if self.job_name not in (SERVER_JOB, WORKER_JOB):
            raise InputError(
                f"--job_name must be ps or worker, or else evaluator, got {self.job_name!r}."
            )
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


def host_list(hosts: Any) -> tuple[str, ...]:
    if isinstance(hosts, str):
        hosts = hosts.split(",") if hosts.strip() else ()
    return tuple(str(host).strip() for host in hosts or ())


def split_address(address: str) -> tuple[str, int]:
    name, _, port = address.rpartition(":")
    return name.strip("[]"), int(port)
