"""Bayesian gradient descent: online learning of a diagonal Gaussian over the weights."""

from __future__ import annotations

import threading
from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.autodiff.point import Point
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.errors import HvpError, InputError
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.refusal import checked_one
from hvp_tf.graph.scopes import building, hoisted
from hvp_tf.graph.settings import check_count, check_number, check_setting, setting_tensor
from hvp_tf.methods.parts import Noise, assign_all, present_values, state_variable
from hvp_tf.runtime import sessions
from hvp_tf.runtime.averaging import Averaging
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import as_params
from hvp_tf.runtime.program import Program
from hvp_tf.runtime.runner import Runner

# What the model's variables hold.
_MEAN, _NEW_SAMPLE, _OTHER = range(3)


class BayesianGradientDescent:
    """Learns a Gaussian over the weights, with mean μ and a standard deviation σ for each weight.

    A step takes `mc_iters` samples θ = μ + σ·ε. With g the gradient of the batch's summed loss at
    θ, and E the mean over the samples, the updates are:

    μ ← μ − mean_eta·σ²·E[g], and σ ← σ·√(1 + (σ·E[g·ε]/2)²) − σ²·E[g·ε]/2.

    `loss` is the batch's mean loss, which the methods multiply by their `batch_size`. Between
    steps, the model's variables hold μ. The attribute `std` is the variable that holds σ.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        params: Iterable[Any],
        *,
        std_init: float,
        mean_eta: float = 1.0,
        mc_iters: int = 10,
        seed: int | None = None,
        name: str = "BayesianGradientDescent",
    ) -> None:
        self.params = params = as_params(params)
        check_scalar(loss, "The loss", params.graph)
        check_number(std_init, "std_init", positive=True)
        check_number(mean_eta, "mean_eta")
        check_count(mc_iters, "mc_iters", least=1)
        self._eta, self._samples = float(mean_eta), mc_iters
        # Some calls take several runs, which another thread must not come between.
        self._lock = threading.RLock()
        with hoisted(params.graph, name):
            self._point = Point(params, once=[loss])
            self._gradient = self._point.gradient(loss, params)
            self._program = Program(self._point, [self._gradient])
            self._averaging = Averaging(self._point, [tf.convert_to_tensor(loss)])
            zeros = tf.zeros([params.size], params.dtype)
            self.std = state_variable(params, "std", zeros + float(std_init))
            self._noise = Noise(params, seed)
            # The rest serves steps that are taken a sample at a time.
            self._mean = state_variable(params, "mean", zeros)
            self._sums = state_variable(params, "sums", tf.stack([zeros, zeros]))
            self._holds = state_variable(params, "holds", _MEAN)
            self._count = state_variable(params, "count", 0)
            self._build_parts()

    def train_op(self, batch_size: Any) -> tf.Operation:
        """An op that takes a whole step in one run.

        `batch_size` is a number or a tensor. Pass 1 if the loss is already a sum.
        """
        params = self.params
        with building(params.graph, "train_op"):
            scale = (
                tf.cast(batch_size, params.dtype) if compat.is_tensor(batch_size) else batch_size
            )
            check_setting(scale, "batch_size", params.graph)
            if not compat.is_tensor(scale):
                check_number(scale, "batch_size", positive=True)
            scale = setting_tensor(scale, params.dtype)
            mean, std, state = (
                self._read_mean(),
                self.std.read_value(),
                self._noise.state.read_value(),
            )

            def add_sample(index: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                noise = self._noise.draw([params.size], state, index + 1)
                sample = self._point.substitutes(params, mean + std * noise)
                (gradient,) = replayed([self._gradient], sample)
                return index + 1, sums + tf.stack([gradient, gradient * noise])

            start = [0, tf.zeros(self._sums.shape, params.dtype)]
            _, sums = compat.light_while(lambda i, _: i < self._samples, add_sample, start, 2)
            return self._update(mean, std, scale * sums, Noise.advanced(state, self._samples))

    def randomize_weights(self, force_std: float | None = None, *, session: Any = None) -> None:
        """Writes a sample of the weights to the model's variables.

        `force_std` replaces σ. Such a sample is for evaluation, and `aggregate_grads` refuses it.
        """
        if force_std is not None:
            check_number(force_std, "force_std")
        forced = -1.0 if force_std is None else force_std
        self._run(session, self._randomize, {self._forced: forced})

    def aggregate_grads(self, batch_size: float, feeds: Feeds = None, session: Any = None) -> None:
        """Adds the gradient at the latest sample to this step. Call `randomize_weights` first."""
        check_number(batch_size, "batch_size", positive=True)
        with self._lock:
            holds, count = self._run(session, [self._holds, self._count])
            if holds != _NEW_SAMPLE:
                raise HvpError(
                    "Call randomize_weights, without force_std, before each aggregate_grads."
                )
            if count >= self._samples:
                raise HvpError(f"All {self._samples} samples of this step are in. Call step.")
            runner = Runner(self._point, feeds, session, averaging=self._averaging)
            (gradient,) = runner.total(self._program)
            self._run(session, self._aggregate, {self._summed: batch_size * gradient})

    def step(self, session: Any = None) -> None:
        """Updates μ and σ from the aggregated gradients, and sets the model's variables to μ."""
        with self._lock:
            count = self._run(session, self._count)
            if count != self._samples:
                raise InputError(
                    f"A step needs mc_iters = {self._samples} samples, but has {count}."
                )
            self._run(session, self._step)

    def _build_parts(self) -> None:
        params, noise = self.params, self._noise
        mean, std, state = self._read_mean(), self.std.read_value(), noise.state.read_value()
        self._forced = tf.placeholder(params.dtype, [], name="force_std")
        is_forced = self._forced >= 0
        sample = mean + tf.where_v2(is_forced, self._forced, std) * noise.draw(
            [params.size], state, 1
        )
        holds = tf.where_v2(
            tf.equal(self._forced, 0), _MEAN, tf.where_v2(is_forced, _OTHER, _NEW_SAMPLE)
        )
        self._randomize = assign_all(
            [*params, self._mean, self._holds, noise.state],
            [
                *params.unflatten(sample),
                mean,
                holds,
                noise.advanced(state, 1),
            ],
        )
        self._summed = tf.placeholder(params.dtype, [params.size], name="gradient")
        terms = tf.stack([self._summed, self._summed * noise.draw([params.size], state)])
        self._aggregate = assign_all(
            [self._sums, self._count, self._holds],
            [self._sums + _finite(terms), self._count + 1, _OTHER],
        )
        self._step = self._update(mean, std, self._sums.read_value(), state)

    def _read_mean(self) -> tf.Tensor:
        # The model's own values count, so that a restore or a write needs no word to us.
        return tf.where_v2(tf.equal(self._holds, _MEAN), present_values(self.params), self._mean)

    def _update(
        self, mean: tf.Tensor, std: tf.Tensor, sums: tf.Tensor, state: tf.Tensor
    ) -> tf.Operation:
        slope, spread = tf.unstack(_finite(sums) / self._samples)
        # √(1 + x²) − x, without its cancellation.
        shrunk = std * tf.exp(-tf.asinh(std * spread / 2))
        parts = self.params.unflatten(mean - self._eta * std**2 * slope)
        return assign_all(
            [*self.params, self.std, self._sums, self._count, self._holds, self._noise.state],
            [*parts, shrunk, tf.zeros_like(sums), 0, _MEAN, state],
        )

    def _run(self, session: Any, fetches: Any, feed: Any = None) -> Any:
        with self._lock:
            return sessions.run(sessions.resolve(session, self.params.graph), fetches, feed)


def _finite(sums: tf.Tensor) -> tf.Tensor:
    return sums * checked_one(tf.is_finite(sums), ["The gradient is not finite."], sums.dtype)
