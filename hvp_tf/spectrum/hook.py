"""Logs curvature to TensorBoard during training."""

from __future__ import annotations

import logging
import os
from typing import Any, Callable

from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.settings import check_count
from hvp_tf.graph.walk import distinct, needed
from hvp_tf.runtime.draws import is_piped
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.spectrum.eigen import top_near
from hvp_tf.spectrum.traces import trace

_logger = logging.getLogger("hvp_tf")


class CurvatureHook(tf.train.SessionRunHook):
    """Writes curvature/sharpness to `output_dir`, and with `trace` also the trace and its error.

    It measures after the first run and then every `every_steps`, by the global step if there is
    one. `feeds` may be a function that gives them. By default they are those of the run.
    """

    def __init__(
        self,
        operator: Curvature,
        output_dir: Any,
        *,
        feeds: Feeds | Callable[[], Feeds] = None,
        every_steps: int = 100,
        trace: bool = True,
        products: int = 30,
        seed: int = 0,
    ) -> None:
        if not isinstance(operator, Curvature):
            raise InputTypeError(f"Expected an operator, such as Hessian, got {operator!r}.")
        check_count(every_steps, "every_steps", least=1)
        self._operator, self._folder, self._feeds = operator, os.fspath(output_dir), feeds
        self._every, self._meter = every_steps, Meter(trace, products, seed)

    def begin(self) -> None:
        self._operator.build()
        self._global_step = tf.train.get_global_step(self._operator.params.graph)
        self._writer = tf.summary.FileWriterCache.get(self._folder)
        programs = self._operator.programs()
        draws = distinct([*programs.product.draws, *programs.loss.draws])
        self._piped = [tensor for tensor in draws if is_piped(tensor)]
        self._step, self._last = 0, -self._every

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs | None:
        """Asks for the run's own input batch: to take another would keep it from the training."""
        if self._feeds or not self._piped or 0 <= self._step + 1 - self._last < self._every:
            return None
        graph = self._operator.params.graph
        fetches = map(graph.as_graph_element, tf.nest.flatten(run_context.original_args.fetches))
        running = set(needed(getattr(each, "op", each) for each in fetches))
        is_training = all(tensor.op in running for tensor in self._piped)
        return tf.train.SessionRunArgs(self._piped) if is_training else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        session, counter = run_context.session, self._global_step
        self._step = self._step + 1 if counter is None else int(session.run(counter))
        if 0 <= self._step - self._last < self._every:
            return
        if self._feeds:
            feeds = self._feeds() if callable(self._feeds) else self._feeds
            return self._log(self._operator.bind(feeds, session))
        if self._piped and not run_values.results:
            return
        piped = dict(zip(self._piped, run_values.results or ()))
        try:
            bound = self._operator.bind(
                {**(run_context.original_args.feed_dict or {}), **piped}, session
            )
        except tf.errors.InvalidArgumentError:
            return  # This run is not a training step: it lacks the loss's inputs.
        self._log(bound)

    def end(self, session: Any) -> None:
        if self._last < 0:
            _logger.warning("CurvatureHook saw no run that fed the loss. Give it feeds=...")

    def _log(self, bound: Any) -> None:
        step = self._last = self._step
        figures = self._meter.measure(bound, f"at step {step}")
        if figures:
            self._writer.add_summary(summary_of(figures), step)
            self._writer.flush()


class Meter:
    """Measures a matrix as it changes. Each search starts from the last top eigenvector."""

    def __init__(self, has_trace: bool, products: int, seed: int) -> None:
        check_count(products, "products", least=4)
        self.names = ("sharpness", "trace", "trace_error")[: 3 if has_trace else 1]
        self._products, self._seed, self._last = products, seed, ()

    def measure(self, bound: Any, when: str) -> dict[str, float]:
        """A figure for each name, or none: a diverged model is the training's to report."""
        guess = self._last if bound.team.is_alone else ()  # A restarted worker would have none.
        try:
            values, (self._last,) = top_near(bound, guess, self._seed)
            figures = values.tolist()
            if "trace" in self.names:
                total = trace(bound, products=self._products, seed=self._seed)
                figures += [total.value, total.error]
        except InputError:
            raise
        except HvpError as error:
            _logger.warning("No curvature %s. %s", when, error)
            return {}
        return dict(zip(self.names, figures))


def summary_of(figures: dict[str, float]) -> tf.Summary:
    values = [tf.Summary.Value(tag=f"curvature/{n}", simple_value=x) for n, x in figures.items()]
    return tf.Summary(value=values)
