"""One task's view of its cluster."""

from __future__ import annotations

import functools
from typing import Any, Callable, ContextManager, Iterable

from absl import flags

from hvp_tf.compat import tf
from hvp_tf.distributed import accounting
from hvp_tf.distributed.accounting import Declaration
from hvp_tf.distributed.chief_creator import ChiefSessionCreator
from hvp_tf.distributed.evaluator import EvaluatorCreator, EvaluatorSession, await_checkpoint
from hvp_tf.distributed.flags import read_flags
from hvp_tf.distributed.placement import DeviceFunction, Placement, keep_ops_on
from hvp_tf.distributed.server import await_workers, start_server
from hvp_tf.distributed.session import ClusterSession
from hvp_tf.distributed.tasks import (
    EVALUATOR_JOB,
    START_TIMEOUT,
    TASK_TIMEOUT,
    WORKER_JOB,
    Tasks,
    host_list,
)
from hvp_tf.distributed.worker_creator import WorkerSessionCreator
from hvp_tf.errors import InputError
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.runtime.team import SERVER_JOB, memos_of


class Cluster:
    """This task's view of a cluster of parameter servers and workers.

    The arguments have the same meanings as the flags of `define_flags`. With no hosts, everything
    runs in this process.
    """

    def __init__(
        self,
        *,
        ps_hosts: str | Iterable[str] = (),
        worker_hosts: str | Iterable[str] = (),
        job_name: str = WORKER_JOB,
        task_index: int = 0,
        start_timeout: float = START_TIMEOUT,
        task_timeout: float = TASK_TIMEOUT,
    ) -> None:
        hosts = host_list(ps_hosts), host_list(worker_hosts)
        self._tasks = Tasks(*hosts, job_name, task_index, start_timeout, task_timeout)
        self._tasks.check()
        self._task_index = task_index
        if self.is_evaluator:  # It has no part in the cluster.
            self._tasks = Tasks((), (), job_name, 0, start_timeout, task_timeout)
        self._placement = Placement(self._tasks)
        self._server: tf.train.Server | None = None
        self._has_opened = False

    @classmethod
    def from_flags(cls, flag_values: flags.FlagValues = flags.FLAGS) -> Cluster:
        """Reads the flags of `define_flags`. If they name no hosts, reads TF_CONFIG or Slurm."""
        return cls(**read_flags(flag_values))

    @property
    def is_server(self) -> bool:
        return self._tasks.job_name == SERVER_JOB

    @property
    def is_chief(self) -> bool:
        return self._tasks.is_chief

    @property
    def is_evaluator(self) -> bool:
        return self._tasks.job_name == EVALUATOR_JOB

    @property
    def task_index(self) -> int:
        return self._task_index

    @property
    def num_workers(self) -> int:
        return self._tasks.num_workers

    def serve(self) -> None:
        """Runs this parameter server until all workers finish. Raises if a worker never does."""
        if not self.is_server:
            raise InputError("Only a task with --job_name=ps serves. Test cluster.is_server first.")
        self._server = self._server or start_server(self._tasks)
        await_workers(self._tasks, self._server)

    def shared(self, task: int | None = None) -> ContextManager[Any]:
        """A scope for variables that all the workers share.

        Each variable goes to server `task`, or by default to the server with the fewest bytes.
        """
        return _scope(self._placement.shared(task))

    def local(self) -> ContextManager[Any]:
        """A scope for variables that belong to this worker only."""
        return _scope(self._placement.local())

    def declare(
        self, *, local: Iterable[Any] = (), saved: Iterable[Any] = (), unsaved: Iterable[Any] = ()
    ) -> Declaration:
        """Declares each variable's role. Pass the result to `session` as `variables`.

        Raises unless each variable of the default graph is listed once, and is on the right job.
        """
        graph = tf.get_default_graph()
        return accounting.declare(self._tasks, graph, local=local, saved=saved, unsaved=unsaved)

    def session(
        self,
        *,
        checkpoint_dir: Any = None,
        hooks: Iterable[Any] = (),
        save_seconds: float = 60.0,
        max_to_keep: int | None = 5,
        variables: Declaration | None = None,
        reset_op: Any = None,
        state_fn: Callable[[tf.Session], Any] | None = None,
        scaffold: tf.train.Scaffold | None = None,
        config: tf.ConfigProto | None = None,
    ) -> ClusterSession:
        """Finalises the default graph, and opens a session once the shared variables are ready.

        Without `variables`, each variable's role follows from the scope that created it. The chief
        saves to `checkpoint_dir` every `save_seconds`, and keeps `max_to_keep` checkpoints. `hooks`
        go to `MonitoredSession`, and the other options go to the session creators.
        """
        tasks, graph = self._tasks, tf.get_default_graph()
        if self.is_server:
            raise InputError("A parameter server opens no session. Call cluster.serve() on it.")
        if self._has_opened and tasks.ps_hosts:
            raise InputError(
                "A worker has one session: closing it lets the servers exit. Do all in the first."
            )
        check_number(save_seconds, "save_seconds")
        if max_to_keep is not None:
            check_count(max_to_keep, "max_to_keep", least=1)
        if variables is None:
            variables = accounting.infer(tasks, self._placement, graph)
        else:
            variables = accounting.declare(tasks, graph, **vars(variables))
        memos = memos_of(graph, variables.saved)
        place = functools.partial(keep_ops_on, tasks.device, graph)
        if tasks.ps_hosts:
            place()
            self._server = self._server or start_server(tasks, config)
        options: dict[str, Any] = {"scaffold": scaffold, "config": config, "state_fn": state_fn}
        options["master"] = self._server.target if self._server else ""
        creator: ChiefSessionCreator | WorkerSessionCreator
        if self.is_evaluator:
            await_checkpoint(checkpoint_dir, tasks.start_timeout)
        if self.is_chief or self.is_evaluator:
            options.update(checkpoint_dir=checkpoint_dir, reset_op=reset_op)
            options["unsaved_vars"] = [*variables.unsaved, *(memo.variable for memo in memos)]
            restoring = ChiefSessionCreator if self.is_chief else EvaluatorCreator
            creator = restoring(variables.saved, variables.local, **options)
            creator._memos, creator._max_to_keep = memos, max_to_keep
            creator._is_saved_to = self.is_chief
        else:
            shared = [*variables.saved, *variables.unsaved]
            creator = WorkerSessionCreator(shared, variables.local, **options)
        if tasks.ps_hosts:
            creator._place_ops = place
        kind: Any = EvaluatorSession if self.is_evaluator else ClusterSession
        session: ClusterSession = kind(tasks, creator, hooks, save_seconds)
        self._has_opened = True
        return session


def _scope(place: DeviceFunction) -> ContextManager[Any]:
    if tf.executing_eagerly():
        raise InputError(
            "A cluster needs graph mode. Build the model inside `with tf.Graph().as_default():`, "
            "or call tf.compat.v1.disable_eager_execution()."
        )
    return tf.device(place)
