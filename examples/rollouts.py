"""Collects experience from vectorised Gymnasium environments."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from networks import Policy


@dataclasses.dataclass(frozen=True)
class Batch:
    observations: np.ndarray
    starts: np.ndarray
    actions: np.ndarray
    first_memory: np.ndarray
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
        first_memory, history, finished = self._memory, [], []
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
        # Where no episode ended, the last ones that did stand in; at first, the unfinished ones.
        self._finished = finished or self._finished
        mean_return = float(np.mean(self._finished or self._returns))
        features = np.concatenate([features, [self._act()[2]]])
        return Batch(observations, starts, actions, first_memory, features, *outcomes, mean_return)

    def _act(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        seed = self.random.randint(2**31, size=2)
        return self._policy.act(self._observations[None], self._starts[None], self._memory, seed)
