"""Plays an exported policy, from the file alone: play.py runs/CartPole-v1-mlp-0/policy.pb"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from absl import app, flags
from environments import make_environments

import hvp_tf

flags.DEFINE_integer("episodes", 5, "How many to play.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the environment.", lower_bound=0)
flags.DEFINE_bool("render", False, "Shows the game. Most tasks need pygame for that.")
FLAGS = flags.FLAGS


def play(policy: hvp_tf.export.Model) -> None:
    # The file names its own task, whatever it is fed.
    inputs: dict[str, Any] = {
        name: np.zeros([size or 1 for size in port.shape]) for name, port in policy.inputs.items()
    }
    task, is_recurrent = policy(**inputs)["env"].item().decode(), "memory" in inputs
    mode = "human" if FLAGS.render else None
    envs = make_environments(task, 1, hide_velocities=is_recurrent, render_mode=mode)
    observations, _ = envs.reset(seed=FLAGS.seed)
    returns = []
    for _ in range(FLAGS.episodes):
        total, ended = 0.0, False
        if is_recurrent:
            inputs["memory"] = np.zeros_like(inputs["memory"])
        while not ended:
            outputs = policy(**{**inputs, "observations": observations[None]})
            if is_recurrent:
                inputs["memory"] = outputs["next_memory"]
            observations, rewards, terminated, truncated, _ = envs.step(outputs["actions"][0])
            total, ended = total + rewards[0], terminated[0] or truncated[0]
        returns.append(total)
    envs.close()
    print(f"{task}: mean return {np.mean(returns):.1f} over {len(returns)} episodes.")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2:
        raise app.UsageError("Give the policy.pb that a TRPO example wrote.")
    try:
        policy = hvp_tf.export.load(arguments[1])
    except hvp_tf.HvpError as error:
        raise SystemExit(str(error)) from None
    if not {"env", "actions"} <= set(policy.outputs):
        raise SystemExit(f"{arguments[1]} is not a policy of the TRPO examples.")
    play(policy)


if __name__ == "__main__":
    app.run(main)
