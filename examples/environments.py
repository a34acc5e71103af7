"""Vectorised Gymnasium tasks."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from absl import app
from gymnasium.spaces import Box, Discrete


class _PositionsOnly(gymnasium.ObservationWrapper):
    """CartPole without its velocities, which a policy must then infer from memory."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = Box(
            env.observation_space.low[::2], env.observation_space.high[::2]
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[::2]


def make_environments(
    name: str, count: int, *, hide_velocities: bool, render_mode: str | None = None
) -> Any:
    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.FlattenObservation(gymnasium.make(name, render_mode=render_mode))
        actions = env.action_space
        if isinstance(actions, Box) and len(actions.shape) == 1:
            env = gymnasium.wrappers.ClipAction(env)
        elif not isinstance(actions, Discrete):
            raise app.UsageError(f"--env needs discrete or vector actions; {name} has {actions}.")
        return _PositionsOnly(env) if hide_velocities and name.startswith("CartPole") else env

    # Older Gymnasium has no choice, and resets in the step that ends an episode.
    mode = {"autoreset_mode": "SameStep"} if hasattr(gymnasium.vector, "AutoresetMode") else {}
    try:
        return gymnasium.vector.SyncVectorEnv([make] * count, **mode)
    except gymnasium.error.Error as error:
        raise app.UsageError(f"--env: {error}") from None
