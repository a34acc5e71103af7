"""Trains examples/trpo.py on MuJoCo tasks, plain and preconditioned. Run it again to resume."""

from __future__ import annotations

import concurrent.futures
import itertools
import json
import os
import pathlib
import subprocess
import sys
from typing import Sequence

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from benchmarks.settings import print_row

flags.DEFINE_list("envs", ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"], "The tasks.")
flags.DEFINE_list("solvers", ["none:0.1", "none:0.01", "kfac:0.01"], "Preconditioner:damping.")
flags.DEFINE_integer("seeds", 3, "Runs of each kind.")
flags.DEFINE_string("out_dir", "runs/learning", "For the runs, and learning.png.")
FLAGS = flags.FLAGS

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "trpo.py"
ENVS, STEPS, ITERATIONS = 16, 128, 488
# Of iterations, about 50,000 steps.
WINDOW = 25
# With -1, TensorFlow runs ops on the caller's thread, which makes acting much faster.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "-1"}


def train(seed: int, env: str, solver: str) -> np.ndarray:
    """The mean return at each iteration, smoothed over the window."""
    folder = pathlib.Path(FLAGS.out_dir, f"{env}-{solver.replace(':', '-')}-{seed}")
    if not (folder / "policy.pb").exists():
        options = {"env": env, "seed": seed, "num_envs": ENVS, "steps": STEPS, "out_dir": folder}
        options.update(zip(("preconditioner", "damping"), solver.split(":")), iterations=ITERATIONS)
        subprocess.run(
            [sys.executable, SCRIPT, *(f"--{k}={v}" for k, v in options.items())],
            env={**os.environ, **ONE_THREAD},
            stdout=subprocess.DEVNULL,
            check=True,
        )
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return np.convolve([row["mean_return"] for row in rows], np.ones(WINDOW) / WINDOW, "valid")


def main(_: Sequence[str]) -> None:
    runs = list(itertools.product(range(FLAGS.seeds), FLAGS.envs, FLAGS.solvers))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        curves = dict(zip(runs, pool.map(train, *zip(*runs))))
    figure = Figure(figsize=(3.8 * len(FLAGS.envs), 3), tight_layout=True)
    millions = np.arange(WINDOW, ITERATIONS + 1) * ENVS * STEPS / 1e6
    print_row("Task", "Solver", "Final return, by seed", "Mean", "Best of the mean", is_header=True)
    for axes, env in zip(np.ravel(figure.subplots(1, len(FLAGS.envs))), FLAGS.envs):
        for colour, solver in zip(map("C{}".format, itertools.count()), FLAGS.solvers):
            seeds = np.array([curves[seed, env, solver] for seed in range(FLAGS.seeds)])
            axes.plot(millions, seeds.T, colour, alpha=0.3, linewidth=0.7)
            axes.plot(millions, seeds.mean(axis=0), colour, label=solver)
            finals = " / ".join(f"{value:,.0f}" for value in seeds[:, -1])
            print_row(
                env,
                solver,
                finals,
                f"{seeds[:, -1].mean():,.0f}",
                f"{seeds.mean(axis=0).max():,.0f}",
            )
        axes.set(title=env, xlabel="Million steps", ylabel="Return")
        axes.legend()
    figure.savefig(pathlib.Path(FLAGS.out_dir, "learning.png"), dpi=90)


if __name__ == "__main__":
    app.run(main)
