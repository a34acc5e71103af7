"""A run's metrics, TensorBoard events, progress bar and learning curve."""

from __future__ import annotations

import contextlib
import json
import pathlib
from typing import Any, Iterator

import tensorflow.compat.v1 as tf
from matplotlib.figure import Figure
from tqdm import tqdm

import hvp_tf


class Progress:
    """Its history is a variable, so that it cannot disagree with the checkpoint after a crash."""

    def __init__(self, out_dir: str, metrics: str | None) -> None:
        self._folder = pathlib.Path(out_dir)
        self._metrics = pathlib.Path(metrics) if metrics else self._folder / "metrics.jsonl"
        history = tf.get_variable("history", initializer="[]", trainable=False)
        text = tf.placeholder(tf.string, [], name="new_history")
        self._read = hvp_tf.compile_function([], history)
        self._write = hvp_tf.compile_function([text], tf.group(history.assign(text)))

    @contextlib.contextmanager
    def until(self, last: int) -> Iterator[int]:
        """Gives the number of iterations that are done. Call `record` once in each further one."""
        for folder in (self._folder, self._metrics.parent):
            folder.mkdir(parents=True, exist_ok=True)
        self._list(json.loads(self._read()))
        done = len(self._rows)
        if done:
            print(f"Resuming after iteration {done}.")
        self._events = tf.summary.FileWriter(str(self._folder))
        try:
            with tqdm(total=max(last, done), initial=done) as self._bar:
                yield done
        finally:
            self._events.close()
            self._draw()
        print(f"Mean return {self._rows[-1]['mean_return']:.1f} at iteration {len(self._rows)}.")
        print(f"The checkpoint, events and learning_curve.png are in {self._folder}.")

    def record(self, mean_return: float, report: hvp_tf.StepReport) -> None:
        rows = json.loads(self._read())
        numbers = {"mean_return": float(mean_return), "kl": report.constraint}
        rows.append({"iteration": len(rows) + 1, **numbers, "step": report.reason.name})
        self._write(json.dumps(rows))
        self._list(rows)
        scalars = [tf.Summary.Value(tag=name, simple_value=x) for name, x in numbers.items()]
        self._events.add_summary(tf.Summary(value=scalars), len(rows))
        self._bar.set_postfix(numbers, refresh=False)
        self._bar.update(len(rows) - self._bar.n)

    def _list(self, rows: list[dict[str, Any]]) -> None:
        self._rows = rows
        self._metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _draw(self) -> None:
        figure = Figure(figsize=(6, 3.5), tight_layout=True)
        axes = figure.subplots()
        axes.plot(*([row[name] for row in self._rows] for name in ("iteration", "mean_return")))
        axes.set(xlabel="Iteration", ylabel="Mean return")
        figure.savefig(self._folder / "learning_curve.png", dpi=120)
