"""What the chief's and the workers' session creators share: each sets up its own variables."""

from __future__ import annotations

import abc
import time
from typing import Any, Callable, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.distributed import faults
from hvp_tf.distributed.faults import ClusterError, GuardedSession
from hvp_tf.distributed.placement import task_of
from hvp_tf.distributed.store import Store
from hvp_tf.distributed.tasks import START_TIMEOUT
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph import effects
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import Once, hoisted
from hvp_tf.graph.settings import check_number
from hvp_tf.graph.walk import needed
from hvp_tf.runtime import initialize
from hvp_tf.runtime.initialize import Initializer, probe

# The chief's signal. It is empty where TensorFlow's own creator is the chief.
PREPARING, RESUMED, NEW = b"preparing", b"resumed", b"new "
NO_CHECKPOINT = "Give the chief a checkpoint_dir, and start the whole job again."


class Creator(tf.train.SessionCreator):
    def __init__(
        self,
        remote_vars: Iterable[Any],
        local_vars: Iterable[Any],
        *,
        master: str = "",
        config: tf.ConfigProto | None = None,
        scaffold: tf.train.Scaffold | None = None,
        max_wait_secs: float = START_TIMEOUT,
        state_fn: Callable[[tf.Session], Any] | None = None,
    ) -> None:
        check_number(max_wait_secs, "max_wait_secs", positive=True)
        if state_fn is not None and not callable(state_fn):
            raise InputTypeError(f"state_fn must be a function of a session, got {state_fn!r}.")
        self._remote, self._local = plain_variables(remote_vars), plain_variables(local_vars)
        everything = [*self._remote, *self._local]
        self._graph = everything[0].graph if everything else tf.get_default_graph()
        self._master, self._config, self._state_fn = master, config, state_fn
        self._max_wait = max_wait_secs
        self._scaffold = scaffold
        self._check_places()
        for name in ("init_op", "ready_op", "ready_for_local_init_op"):
            if getattr(scaffold, name, None) is not None:
                raise InputError(
                    f"The scaffold's {name} cannot be merged: the lists of variables decide what "
                    "is initialised and awaited. Leave it out, and use init_fn or state_fn."
                )
        self._built = Once(self._build)
        # Lets a cluster place the ops that hooks and creators add.
        self._place_ops: Callable[[], None] = lambda: None
        # The chief's signal, when this task last opened a session.
        self._seen = b""

    def create_session(self) -> tf.Session:
        """Returns once the shared variables are ready and the local ones are initialised."""
        self._built()
        check = self._deadline(self._max_wait)
        while True:
            try:
                session = self._open(check)
            except faults.RECOVERABLE:
                time.sleep(faults.POLL_SECONDS)
            else:
                session.join(None, lambda run: run())
                return session

    def _deadline(self, seconds: float) -> Callable[[], None]:
        """A function that raises once the session has been kept waiting for too long."""
        deadline = time.monotonic() + seconds
        self._obstacle = "The parameter servers did not answer"

        def check() -> None:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"{self._obstacle}, after {seconds:g} s. See that the chief and the servers "
                    "run, with the same hosts and model, or allow more time."
                )

        return check

    def _connect(self, check: Callable[[], None]) -> GuardedSession:
        return GuardedSession(self._master, self._graph, self._filtered(), self._probes, check)

    def _open(self, check: Callable[[], None]) -> GuardedSession:
        session = self._connect(check)
        try:
            self._prepare(session)
        except BaseException:
            session.close()
            raise
        return session

    def _prepare(self, session: tf.Session) -> None:
        self._prepare_shared(session)
        initialize.reset(self._own, session, self._init_feed)
        session.run(self._local_init_ops)
        if self._state_fn:
            self._state_fn(session)

    @abc.abstractmethod
    def _prepare_shared(self, session: tf.Session) -> None:
        """Returns when the shared variables are ready."""

    def _add_ops(self) -> None:
        self._shared, self._own = (
            Initializer(each).build() for each in (self._remote, self._local)
        )
        on_each_server = {task_of(v.device): compat.variable_source(v) for v in self._remote}
        self._probes = list(map(probe, on_each_server.values()))
        with tf.device(min(on_each_server, default=None)):
            self._signal = Store("hvp_tf_signal")
        self._init_feed = getattr(self._scaffold, "init_feed_dict", None)
        listed = getattr(self._scaffold, "local_init_op", None)
        self._local_init_ops = [
            *self._graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS),
            *self._graph.get_collection(tf.GraphKeys.LOCAL_INIT_OP),
            *tf.nest.flatten([] if listed is None else listed),
        ]
        self._check_leaves_shared_state(self._local_init_ops)

    def _build(self) -> None:
        with hoisted(self._graph, type(self).__name__):
            self._add_ops()
        with self._graph.as_default():
            if self._remote and not self._graph.get_collection(tf.GraphKeys.SAVERS):
                tf.add_to_collection(
                    tf.GraphKeys.SAVERS, tf.train.Saver(self._remote)
                )  # For hooks.
            if self._scaffold:
                self._scaffold.finalize()  # Hooks that were given it expect its defaults.
        self._place_ops()
        self._graph.finalize()

    def _filtered(self) -> tf.ConfigProto:
        """A session waits for every task that it can see, so it sees only those that it uses."""
        config = tf.ConfigProto()
        config.CopyFrom(self._config or config)
        if self._master and not config.device_filters:
            servers = {task_of(variable.device) for variable in self._remote}
            used = {
                task_of(device) for device in {op.device for op in self._graph.get_operations()}
            }
            config.device_filters.extend(task for task in used if "task" in task or task in servers)
        return config

    def _check_places(self) -> None:
        remote = {compat.variable_source(variable).op for variable in self._remote}
        jobs = {tf.DeviceSpec.from_string(op.device).job for op in remote}
        for variable in self._local:
            op = compat.variable_source(variable).op
            if op in remote:
                raise InputError(f"{op.name} is listed as both shared and local. Choose one.")
            spec = tf.DeviceSpec.from_string(op.device)
            if self._master and (spec.task is None or spec.job in jobs):
                raise InputError(
                    f"The local variable {op.name} is on {op.device or 'no device'}, where other "
                    "workers could write it too. Create it under this worker's job and task."
                )

    def _check_leaves_shared_state(self, fetches: list[Any]) -> None:
        remote = {compat.variable_source(variable).op for variable in self._remote}
        roots = [getattr(each, "op", each) for each in map(self._graph.as_graph_element, fetches)]
        for op in needed(roots):
            is_reset = op.type in ("Assign", "AssignVariableOp") and effects.writes_variable(op)
            if is_reset and op.inputs[0].op in remote:
                raise InputError(
                    f"The local init op sets the shared variable {op.inputs[0].op.name}, so each "
                    "worker that starts would reset it. Make it the chief's reset_op instead."
                )
