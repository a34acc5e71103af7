"""Training on a parameter-server cluster, on TensorFlow's own distributed runtime."""

from hvp_tf.distributed.accounting import Declaration
from hvp_tf.distributed.chief_creator import ChiefSessionCreator
from hvp_tf.distributed.cluster import Cluster
from hvp_tf.distributed.faults import ClusterError, Interrupted
from hvp_tf.distributed.flags import define_flags
from hvp_tf.distributed.session import ClusterSession
from hvp_tf.distributed.signals import Stopped
from hvp_tf.distributed.worker_creator import WorkerSessionCreator

__all__ = [  # noqa: RUF022 (grouped by purpose)
    "define_flags",
    "Cluster",
    "ClusterSession",
    "Declaration",
    # For a cluster that you start yourself
    "ChiefSessionCreator",
    "WorkerSessionCreator",
    # Errors
    "ClusterError",
    "Interrupted",
    "Stopped",
]
