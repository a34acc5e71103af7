"""A run's checkpoint, metrics, TensorBoard events, progress bar and learning curve."""

from __future__ import annotations

import json
import pathlib
from typing import Any, Iterator

import tensorflow.compat.v1 as tf
from absl import app
from matplotlib.figure import Figure
from tqdm import tqdm


class Progress:
    """Create it once the model is built. It restores any checkpoint in `out_dir`."""

    def __init__(self, session: tf.Session, out_dir: str, metrics: str | None) -> None:
        self._session, self._folder = session, pathlib.Path(out_dir)
        self._metrics = pathlib.Path(metrics) if metrics else self._folder / "metrics.jsonl"
        for folder in (self._folder, self._metrics.parent):
            folder.mkdir(parents=True, exist_ok=True)
        # The history lives in the checkpoint, so that the two cannot disagree after a crash.
        self._history = tf.get_variable("history", initializer="[]", trainable=False)
        self._saver = tf.train.Saver(max_to_keep=2, save_relative_paths=True)
        self._rows: list[dict[str, Any]] = []
        checkpoint = tf.train.latest_checkpoint(out_dir)
        if checkpoint:
            self._restore(checkpoint)
        self._metrics.write_text("".join(json.dumps(row) + "\n" for row in self._rows))

    @property
    def iteration(self) -> int:
        return len(self._rows)

    def until(self, last: int) -> Iterator[int]:
        """The remaining iterations. Call `record` once in each."""
        self._events = tf.summary.FileWriter(str(self._folder))
        todo = range(self.iteration, last)
        self._bar = tqdm(todo, total=max(last, self.iteration), initial=self.iteration)
        try:
            yield from self._bar
        finally:
            self._events.close()
            self._draw()
        print(f"Mean return {self._rows[-1]['mean_return']:.1f} at iteration {self.iteration}.")
        print(f"The checkpoint, events and learning_curve.png are in {self._folder}.")

    def record(self, **values: Any) -> None:
        self._rows.append({"iteration": self.iteration + 1, **values})
        self._session.run(
            self._history.initializer, {self._history.initial_value: json.dumps(self._rows)}
        )
        prefix = str(self._folder / "model")
        self._saver.save(self._session, prefix, self.iteration, write_meta_graph=False)
        with self._metrics.open("a") as file:
            print(json.dumps(self._rows[-1]), file=file)
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        scalars = [tf.Summary.Value(tag=name, simple_value=x) for name, x in numbers.items()]
        self._events.add_summary(tf.Summary(value=scalars), self.iteration)
        self._bar.set_postfix(numbers, refresh=False)

    def _restore(self, checkpoint: str) -> None:
        wanted = {variable.op.name: variable.shape.as_list() for variable in tf.global_variables()}
        if dict(tf.train.list_variables(checkpoint)) != wanted:
            raise app.UsageError(
                f"{checkpoint} is of another task or policy. Choose another --out_dir."
            )
        self._saver.restore(self._session, checkpoint)
        kept = tf.train.get_checkpoint_state(str(self._folder)).all_model_checkpoint_paths
        self._saver.recover_last_checkpoints(kept)
        self._rows = json.loads(self._session.run(self._history))
        print(f"Resuming after iteration {self.iteration}.")

    def _draw(self) -> None:
        figure = Figure(figsize=(6, 3.5), tight_layout=True)
        axes = figure.subplots()
        axes.plot(*([row[name] for row in self._rows] for name in ("iteration", "mean_return")))
        axes.set(xlabel="Iteration", ylabel="Mean return")
        figure.savefig(self._folder / "learning_curve.png", dpi=120)
