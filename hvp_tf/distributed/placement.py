"""Which task holds each variable, and runs each op."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Callable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed.tasks import Tasks
from hvp_tf.errors import InputError
from hvp_tf.graph.effects import VARIABLES
from hvp_tf.graph.settings import check_count
from hvp_tf.runtime.team import SERVER_JOB

DeviceFunction = Callable[[tf.Operation], str]


class Placement:
    """Device functions. Only variables go to the servers: rows stay on their worker."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        # For each graph: the bytes on each server, and whether each placed variable is local.
        self._loads: weakref.WeakKeyDictionary[tf.Graph, collections.Counter[int]]
        self._is_local: weakref.WeakKeyDictionary[tf.Graph, dict[str, bool]]
        self._loads, self._is_local = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()

    def shared(self, task: int | None) -> DeviceFunction:
        servers = len(self._tasks.ps_hosts)
        if task is not None:
            check_count(task, "task")
            if task >= servers > 0:
                raise InputError(f"There is no server {task}: --ps_hosts lists {servers}.")
        return functools.partial(self._place, is_local=False, task=task)

    def local(self) -> DeviceFunction:
        return functools.partial(self._place, is_local=True, task=None)

    def is_local(self, variable: tf.Variable) -> bool | None:
        """By the scope that made it, or its primary if it is a slot. None outside both scopes."""
        op = compat.variable_source(variable).op
        names = [op.name, *(group.decode()[len("loc:@") :] for group in op.colocation_groups())]
        known = self._is_local.get(op.graph, {})
        return next((known[name] for name in names if name in known), None)

    def _place(self, op: tf.Operation, *, is_local: bool, task: int | None) -> str:
        chosen = tf.DeviceSpec.from_string(op.device)
        if op.type in VARIABLES:
            # Inner scopes are asked first.
            is_local = self._is_local.setdefault(op.graph, {}).setdefault(op.name, is_local)
        if chosen.job or not self._tasks.ps_hosts:
            return str(op.device)
        if op.type.startswith("Mutable") and not is_local:
            raise InputError(
                f"The table {op.name} cannot be shared. Create it outside cluster.shared(), for "
                "one on each worker, or keep its contents in a variable."
            )
        if is_local or op.type not in VARIABLES:
            return self._tasks.device + chosen.to_string()
        loads = self._loads.setdefault(op.graph, collections.Counter())
        if task is None:
            task = min(range(len(self._tasks.ps_hosts)), key=loads.__getitem__)
        elements = tf.TensorShape(op.get_attr("shape")).num_elements() or 1
        loads[task] += elements * op.get_attr("dtype").size
        device = "" if chosen.device_type == "GPU" else chosen.to_string()  # Servers have none.
        return f"/job:{SERVER_JOB}/task:{task}{device}"


def keep_ops_on(worker: str, graph: tf.Graph) -> None:
    """Gives `worker` the ops that name no task, which TensorFlow would send to the first server."""
    for op in graph.get_operations():
        spec = tf.DeviceSpec.from_string(op.device)
        if not spec.job and not compat.is_colocated(op):
            compat.set_device(op, worker + spec.to_string())


def task_of(device: str) -> str:
    """`device` without its replica, type and index."""
    spec = tf.DeviceSpec.from_string(device)
    return str(tf.DeviceSpec(job=spec.job, task=spec.task).to_string())
