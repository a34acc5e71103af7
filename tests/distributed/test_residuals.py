"""A bound operator's residuals lie on its worker, and outlast a server."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf import compat
from tests.distributed.processes import Job, wait_for
from tests.runtime.test_store import V, X, count_entries, matrix, model
from tests.truth import assert_close


def bind_and_lose_the_server(cluster, folder):
    with cluster.shared():
        x, w, _, loss = model()
    hessian = hvp_tf.Hessian(loss, [w])
    hessian.programs()  # The stores come late, once the graph is finalised.
    with cluster.session(checkpoint_dir=folder / "run") as session:
        kept, dropped = (hessian.bind({x: X}, session) for _ in range(2))
        found = [kept @ V, dropped @ V]
        (folder / "bound").touch()
        wait_for((folder / "restarted").exists)
        session.run(w)
        del dropped
        found.append(kept @ np.eye(len(V)) @ V)
        devices = {op.device for op in session.graph.get_operations() if op.type == "MapPeek"}
        with compat.reopened(session.graph):
            size = count_entries(session.graph)
        before = session.run(size)
        del kept
        return found, devices, [before, session.run(size)]


@pytest.mark.slow
def test_they_stay_on_the_worker_and_are_freed_after_a_recovery(tmp_path):
    with Job(1, 1) as job:
        (server,), (chief,) = job.servers(), job.workers(bind_and_lose_the_server, tmp_path)
        wait_for((tmp_path / "bound").exists)
        server.kill()
        server.start()
        (tmp_path / "restarted").touch()
        found, devices, counts = chief.result()
    assert_close(found, [matrix() @ V] * 3)
    assert [tf.DeviceSpec.from_string(device).job for device in devices] == ["worker"]
    assert counts == [1, 0]
