"""A Keras operator's first bind, beside later ones with other weights and rows."""

from __future__ import annotations

import time
from typing import Any, Sequence

import keras
import numpy as np
from absl import app

import hvp_tf
from benchmarks.keras_models import MODELS, trained
from benchmarks.settings import print_row


def seconds(model: Any, x: np.ndarray, y: np.ndarray, batch_size: int | None) -> list[float]:
    """The processor time of each bind with its first product."""
    operator, found = hvp_tf.keras.operator(model), []
    for shift in range(8):
        model.set_weights([0.99 * each for each in model.get_weights()])
        rows, start = slice(shift, 128 + 5 * shift), time.process_time()
        bound = operator.bind((x[rows], y[rows]), batch_size=batch_size)
        bound @ np.ones(bound.shape[0])
        found.append(time.process_time() - start)
    return found


def main(_: Sequence[str]) -> None:
    print_row("Model", "batch_size", "First, s", "Later, s", "Share", is_header=True)
    for name in MODELS:
        problem = trained(name, keras, rows=256, width=16, epochs=1)
        for batch_size in (None, 64):
            first, *others = seconds(*problem, batch_size)
            later = float(np.median(others))
            print_row(name, str(batch_size), f"{first:.2f}", f"{later:.3f}", f"{later / first:.1%}")


if __name__ == "__main__":
    app.run(main)
