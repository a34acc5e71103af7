"""Trains CartPole in real garage with our optimizer as the only change, and resumes its snapshot.

Before each of our steps, garage's own optimizer is timed on the same batch, and its step undone.
"""

from __future__ import annotations

import statistics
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
        self.times: list[tuple[float, float]] = []
        self.reports: list[Any] = []

    def watching(self) -> Any:
        set_up, step = ConjugateGradientOptimizer.update_opt, ConjugateGradientOptimizer.optimize

        def update_opt(optimizer: Any, **arguments: Any) -> None:
            self._policy = arguments["target"]
            self._peer.update_opt(**arguments)
            set_up(optimizer, **arguments)

        def optimize(optimizer: Any, inputs: Sequence[np.ndarray]) -> None:
            start, began = self._policy.get_param_values(), time.perf_counter()
            self._peer.optimize(inputs)
            theirs = time.perf_counter() - began
            self._policy.set_param_values(start)
            began = time.perf_counter()
            step(optimizer, inputs)
            self.times.append((theirs, time.perf_counter() - began))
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


def main(_: Sequence[str]) -> None:
    epochs, rows = flags.FLAGS.epochs, []
    for name, policy_class in POLICIES.items():
        shadow = Shadow(recurrent=name == "GRU")
        # Closing a GymEnv imports a viewer, which wants a display.
        no_display = mock.patch.object(GymEnv, "close")
        with tempfile.TemporaryDirectory() as folder, shadow.watching(), no_display:
            snapshots = SnapshotConfig(folder, "last", 1)
            trained = train(policy_class, snapshots, epochs)
            resumed = resume(snapshots, epochs + MORE_EPOCHS)
        if len(shadow.reports) != epochs + MORE_EPOCHS or resumed < 0.75 * EPISODE_LENGTH:
            raise SystemExit(f"{name}: return {resumed:.0f} after {len(shadow.reports)} steps.")
        theirs, ours = (1000 * statistics.median(each) for each in zip(*shadow.times))
        ratio = statistics.median(a / b for a, b in shadow.times)
        accepted = sum(report.accepted for report in shadow.reports)
        routes = "/".join(sorted({report.route.name for report in shadow.reports}))
        rows.append(
            f"| {name} | {trained:.0f} | {resumed:.0f} | {accepted} of {len(shadow.reports)} "
            f"| {routes} | {theirs:.0f} / {ours:.0f} | **{ratio:.2f}** |"
        )
    print(
        "| Policy | Return | After resuming | Accepted | Route | garage / ours, ms | Times faster |"
    )
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    app.run(main)
