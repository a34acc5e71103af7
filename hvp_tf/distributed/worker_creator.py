"""A worker waits for the shared variables, and never writes them."""

from __future__ import annotations

import time

from hvp_tf.compat import tf
from hvp_tf.distributed import faults
from hvp_tf.distributed.creator import NEW, NO_CHECKPOINT, PREPARING, Creator
from hvp_tf.distributed.faults import ClusterError
from hvp_tf.runtime import initialize


class WorkerSessionCreator(Creator):
    """The session creator for the `MonitoredSession` of a worker other than the chief.

    It waits only for `remote_vars` to be initialised, and never writes them. It then initialises
    `local_vars`, runs the local init ops, and calls `state_fn(session)`. It repeats these steps
    after each recovery.
    """

    def _prepare_shared(self, session: tf.Session) -> None:
        while True:
            missing = [variable.op.name for variable in initialize.missing(self._shared, session)]
            (signal,) = self._signal.get(session, [0])
            if not missing and signal != PREPARING:
                break
            self._obstacle = (
                f"The chief has not initialised {', '.join(missing)}"
                if missing
                else "The chief has not finished setting up the shared variables"
            )
            time.sleep(faults.POLL_SECONDS)
        if self._seen and signal.startswith(NEW) and signal != self._seen:
            raise ClusterError(
                f"The shared variables were lost, and have started from nothing. {NO_CHECKPOINT}"
            )
        self._seen = signal
