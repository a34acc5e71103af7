"""A natural evolution strategy."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.layout import as_array, check_graph
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.scopes import building, hoisted
from hvp_tf.graph.settings import check_count, check_number
from hvp_tf.methods.parts import Noise, assign_all, present_values
from hvp_tf.methods.population import evaluate_population
from hvp_tf.runtime import sessions
from hvp_tf.runtime.params import as_params

_NOT_A_NUMBER = "A fitness is NaN. Give a member that fails the worst fitness instead."


class EvolutionStrategy:
    """Maximises a fitness by the update θ ← θ + learning_rate / (size·std) · Σ uᵢ·εᵢ.

    Member i of the population is θ + std·εᵢ, and the noise vectors εᵢ come in opposite pairs. uᵢ is
    the rank of member i's fitness, scaled to [−½, ½]. Members with equal fitness share their mean
    rank.

    `population` is a tensor with one member in each row, and stays the same until the next step.
    Its seed is stored in a variable, so a restored run samples the same members.
    """

    def __init__(
        self,
        params: Iterable[Any],
        *,
        size: int = 50,
        std: float = 0.1,
        learning_rate: float = 0.1,
        seed: int | None = None,
        name: str = "EvolutionStrategy",
    ) -> None:
        self.params = params = as_params(params)
        check_count(size, "size", least=2)
        if size % 2:
            raise InputError(f"size must be even, since the members come in pairs; got {size}.")
        check_number(std, "std", positive=True)
        check_number(learning_rate, "learning_rate")
        self._size, self._gain = size, float(learning_rate / (size * std))
        with hoisted(params.graph, name):
            self._noise = Noise(params, seed)
            self._state, self._centre = self._noise.state.read_value(), present_values(params)
            half = self._noise.draw([size // 2, params.size], self._state)
            self._directions = tf.concat([half, -half], axis=0)
            self.population = self._centre + float(std) * self._directions
            self._told = tf.placeholder(tf.float64, [size], name="fitness")
            self._tell = self._step(self._told)

    def train_op(self, fitness: tf.Tensor) -> tf.Operation:
        """An op that takes a whole step. `fitness` is a scalar tensor, and needs no gradient."""
        check_graph(fitness, "The fitness", self.params.graph)
        if not fitness.shape.is_compatible_with([]):
            raise InputError(f"The fitness must be one number, but has shape {fitness.shape}.")
        with building(self.params.graph, "train_op"):
            scores = evaluate_population(fitness, self.params, self.population)
            return self._step(tf.ensure_shape(tf.cast(scores, tf.float64), [self._size]))

    def ask(self, session: Any = None) -> np.ndarray:
        """Returns the population as an array, with one member in each row."""
        return np.asarray(
            sessions.run(sessions.resolve(session, self.params.graph), self.population)
        )

    def tell(self, fitness: Any, session: Any = None) -> None:
        """Takes a step, given the fitness of each member that `ask` returned."""
        scores = as_array(fitness, "fitness", (self._size,), tf.float64)
        if np.isnan(scores).any():
            raise InputError(_NOT_A_NUMBER)
        sessions.run(sessions.resolve(session, self.params.graph), self._tell, {self._told: scores})

    def _step(self, scores: tf.Tensor) -> tf.Operation:
        factor = checked_one(~tf.is_nan(scores), [_NOT_A_NUMBER], self.params.dtype)
        ordered = tf.sort(scores)
        below, up_to = (tf.searchsorted(ordered, scores, side) for side in ("left", "right"))
        ranks = tf.cast(below + up_to - 1, self.params.dtype) / 2
        utilities = factor * (ranks / (self._size - 1) - 0.5)
        moved = self._centre + self._gain * tf.matmul(utilities[None], self._directions)[0]
        return assign_all(
            [*self.params, self._noise.state],
            [*self.params.unflatten(moved), Noise.advanced(self._state, 1)],
        )
