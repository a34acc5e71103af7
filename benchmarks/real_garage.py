"""Trains CartPole in real garage with our optimizer as the only change, and resumes its snapshot.

Before each of our steps, garage's own optimizer is timed on the same batch, and its step undone.
"""

from __future__ import annotations

import functools
import tempfile
import time
from typing import Any, Sequence
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from garage.envs import GymEnv
from garage.experiment import SnapshotConfig, deterministic
from garage.np.baselines import LinearFeatureBaseline
from garage.sampler import LocalSampler
from garage.tf import optimizers
from garage.tf.algos import TRPO
from garage.tf.policies import CategoricalGRUPolicy, CategoricalMLPPolicy
from garage.trainer import TFTrainer

from benchmarks.settings import print_row, ratio, timer
from legacy_compat.garage import ConjugateGradientOptimizer

flags.DEFINE_integer("epochs", 30, "Epochs before the snapshot is resumed.", lower_bound=2)

MORE_EPOCHS, BATCH_SIZE, EPISODE_LENGTH = 5, 4000, 200
POLICIES = {"MLP": CategoricalMLPPolicy, "GRU": CategoricalGRUPolicy}


class Shadow:
    """Runs garage's optimizer beside ours."""

    def __init__(self, recurrent: bool) -> None:
        # garage cannot differentiate its loop twice. Its own recurrent example uses this instead.
        approach = optimizers.FiniteDifferenceHVP(base_eps=1e-5) if recurrent else None
        self._peer = optimizers.ConjugateGradientOptimizer(hvp_approach=approach)
        # Theirs and ours, for each update. Setting up counts toward the update that follows.
        self.times: list[np.ndarray] = []
        self._unpaid = np.zeros(2)
        self.reports: list[Any] = []

    def watching(self) -> Any:
        set_up, step = ConjugateGradientOptimizer.update_opt, ConjugateGradientOptimizer.optimize

        def update_opt(optimizer: Any, **arguments: Any) -> None:
            self._policy = arguments["target"]
            sides = self._peer.update_opt, functools.partial(set_up, optimizer)
            self._unpaid += [timer(functools.partial(side, **arguments))() for side in sides]

        def optimize(optimizer: Any, inputs: Sequence[np.ndarray]) -> None:
            start = self._policy.get_param_values()
            theirs = timer(lambda: self._peer.optimize(inputs))()
            self._policy.set_param_values(start)
            ours = timer(lambda: step(optimizer, inputs))()
            self.times.append(np.add(self._unpaid, [theirs, ours]))
            self._unpaid[:] = 0
            self.reports.append(optimizer.last_report)

        return mock.patch.multiple(
            ConjugateGradientOptimizer, update_opt=update_opt, optimize=optimize
        )


def train(policy_class: Any, snapshots: SnapshotConfig, epochs: int) -> float:
    with tf.Graph().as_default(), TFTrainer(snapshots) as trainer:
        deterministic.set_seed(1)
        env = GymEnv("CartPole-v1", max_episode_length=EPISODE_LENGTH)
        policy = policy_class(env_spec=env.spec, name="policy")
        algorithm = TRPO(
            env_spec=env.spec,
            policy=policy,
            baseline=LinearFeatureBaseline(env_spec=env.spec),
            sampler=LocalSampler(policy, env, max_episode_length=EPISODE_LENGTH, is_tf_worker=True),
            optimizer=ConjugateGradientOptimizer,
        )
        trainer.setup(algorithm, env)
        return trainer.train(n_epochs=epochs, batch_size=BATCH_SIZE)


def resume(snapshots: SnapshotConfig, epochs: int) -> float:
    with tf.Graph().as_default(), TFTrainer(snapshots) as trainer:
        trainer.restore(snapshots.snapshot_dir)
        return trainer.resume(n_epochs=epochs)


def cells(times: np.ndarray, elapsed: float, epochs: int) -> list[str]:
    """One update, all of them, and the whole run as it would be with garage's optimizer alone."""
    theirs, ours = times.T
    whole, is_behind = elapsed - ours.sum(), np.cumsum(ours - theirs)[:epochs] > 0
    return [
        f"{1e3 * np.median(theirs):.0f} / {1e3 * np.median(ours):.0f}",
        ratio(theirs, ours),
        f"{theirs[0]:.1f} / {ours[0]:.1f}",
        f"{theirs.sum():.1f} / {ours.sum():.1f}",
        f"**{theirs.sum() / ours.sum():.2f}**",
        f"{(theirs - ours).sum() / whole:.0%} of {whole:.0f} s",
        "never" if is_behind[-1] else str(len(np.trim_zeros(is_behind, "b")) + 1),
    ]


def main(_: Sequence[str]) -> None:
    epochs, rows = flags.FLAGS.epochs, []
    for name, policy_class in POLICIES.items():
        shadow, began = Shadow(recurrent=name == "GRU"), time.perf_counter()
        # Closing a GymEnv imports a viewer, which wants a display.
        no_display = mock.patch.object(GymEnv, "close")
        with tempfile.TemporaryDirectory() as folder, shadow.watching(), no_display:
            snapshots = SnapshotConfig(folder, "last", 1)
            trained = train(policy_class, snapshots, epochs)
            resumed = resume(snapshots, epochs + MORE_EPOCHS)
        if len(shadow.reports) != epochs + MORE_EPOCHS or resumed < 0.75 * EPISODE_LENGTH:
            raise SystemExit(f"{name}: return {resumed:.0f} after {len(shadow.reports)} steps.")
        accepted = f"{sum(report.accepted for report in shadow.reports)} of {len(shadow.reports)}"
        times = cells(np.array(shadow.times), time.perf_counter() - began, epochs)
        rows.append([name, f"{trained:.0f} / {resumed:.0f}", accepted, *times])
    columns = ["Update, ms", "Times faster", "First, s", "All, s", "Times faster", "Run saved"]
    print_row("Policy", "Returns", "Accepted", *columns, "Ahead from update", is_header=True)
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    app.run(main)
