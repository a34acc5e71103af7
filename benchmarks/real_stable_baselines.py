"""Trains CartPole with stable-baselines 2's TRPO, changed only as docs/migrating.md says."""

from __future__ import annotations

import inspect
from typing import Any, Sequence

import gym
import numpy as np
from absl import app, flags
from stable_baselines.common.evaluation import evaluate_policy
from stable_baselines.trpo_mpi import trpo_mpi

from benchmarks import recipes
from benchmarks.settings import gap, print_row

flags.DEFINE_integer("batches", 25, "Of 1,024 steps each.", lower_bound=2)

SOLVED, STEP_TOLERANCE = 180, 1e-2


def first_step(source: str) -> tuple[Any, np.ndarray]:
    program: dict[str, Any] = {"__name__": trpo_mpi.__name__}
    exec(compile(source, trpo_mpi.__file__, "exec"), program)
    model = program["TRPO"]("MlpPolicy", gym.make("CartPole-v0"), seed=0, n_cpu_tf_sess=1)
    start = model.get_flat()
    model.learn(model.timesteps_per_batch)
    return model, model.get_flat() - start


def main(_: Sequence[str]) -> None:
    source = inspect.getsource(trpo_mpi)
    _, theirs = first_step(source)
    print_row("Change", "First step's gap", "Return", is_header=True)
    for name, diff in zip(("helpers", "TrustRegion"), recipes.diffs("stable-baselines 2")):
        model, step = first_step(recipes.applied(diff, source))
        distance = gap(step, theirs, STEP_TOLERANCE, f"With {name}, the first step")
        model.learn((flags.FLAGS.batches - 1) * model.timesteps_per_batch)
        score, _ = evaluate_policy(model, gym.make("CartPole-v0"))
        print_row(name, f"{distance:.0e}", f"{score:.0f}")
        if score < SOLVED:
            raise SystemExit(f"With {name}, it did not learn.")


if __name__ == "__main__":
    app.run(main)
