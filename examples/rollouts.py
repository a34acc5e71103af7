"""Collects experience from vectorised Gymnasium environments."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium
import numpy as np
from absl import app
from gymnasium.spaces import Box, Discrete
from networks import Policy


class _PositionsOnly(gymnasium.ObservationWrapper):
    """CartPole without its velocities, which a policy must then infer from memory."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = Box(
            env.observation_space.low[::2], env.observation_space.high[::2]
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[::2]


def make_environments(name: str, count: int, *, hide_velocities: bool) -> Any:
    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.FlattenObservation(gymnasium.make(name))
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


@dataclasses.dataclass(frozen=True)
class Batch:
    feed: dict[Any, np.ndarray]
    # The baseline's inputs, with one step more than the rest.
    features: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    mean_return: float

    def advantages(self, values: np.ndarray, *, discount: float, smoothing: float) -> np.ndarray:
        """Generalised advantage estimates."""
        # At a time limit the task would have gone on, from a state much like the last one.
        following = np.where(self.truncated, values[:-1], values[1:]) * ~self.terminated
        estimates = self.rewards + discount * following - values[:-1]
        carried = discount * smoothing * ~(self.terminated | self.truncated)
        for step in reversed(range(len(estimates) - 1)):
            estimates[step] += carried[step] * estimates[step + 1]
        return estimates


class Rollouts:
    """Episodes carry on from one batch to the next."""

    def __init__(self, envs: Any, policy: Policy, random: np.random.RandomState) -> None:
        self.random = random
        self._envs, self._policy = envs, policy
        self._observations, _ = envs.reset(seed=int(random.randint(2**31)))
        self._starts = np.ones(envs.num_envs, bool)
        self._memory = np.zeros([envs.num_envs, policy.memory.shape.as_list()[1]])
        self._returns = np.zeros(envs.num_envs)
        self._finished: list[float] = []

    def collect(self, steps: int) -> Batch:
        policy, first_memory, history, finished = self._policy, self._memory, [], []
        for _ in range(steps):
            actions, self._memory, features = self._act()
            seen = (self._observations, self._starts, actions, features)
            self._observations, rewards, terminated, truncated, _ = self._envs.step(actions)
            history.append((*seen, rewards, terminated, truncated))
            self._starts = terminated | truncated
            self._returns += rewards
            finished.extend(self._returns[self._starts])
            self._returns[self._starts] = 0
        observations, starts, actions, features, *outcomes = map(np.array, zip(*history))
        feed = {
            policy.observations: observations,
            policy.starts: starts,
            policy.actions: actions,
            policy.memory: first_memory,
        }
        # Where no episode ended, the last ones that did stand in; at first, the unfinished ones.
        self._finished = finished or self._finished
        mean_return = float(np.mean(self._finished or self._returns))
        return Batch(feed, np.concatenate([features, [self._act()[2]]]), *outcomes, mean_return)

    def _act(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        seed = self.random.randint(2**31, size=2)
        return self._policy.act(self._observations[None], self._starts[None], self._memory, seed)
