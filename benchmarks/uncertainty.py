"""Laplace variances and self-influence, beside laplace-torch, curvlinops and kronfluence.

Each contender gets the same weights and rows, in a new process. The clock starts once that has
imported its library and built its model. Nothing fitted in the first call is given to the second.
"""

from __future__ import annotations

import hashlib
import json
import pathlib
import sys
from typing import Any, Callable, NamedTuple, Sequence

import keras
import numpy as np
from absl import app, flags
from scipy import ndimage
from scipy.stats import spearmanr

import hvp_tf.keras
from benchmarks.peer import OUT_OF_TIME, PYTHON, ROOT, Peer, twice
from benchmarks.settings import print_row
from examples import digits


class Case(NamedTuple):
    filters: Sequence[int]
    units: Sequence[int]
    side: int
    rows: int
    test_rows: int
    epochs: int


CASES = {
    "mlp": Case((), (64, 32), 8, 1400, 397, 30),
    "convnet": Case((8, 16), (32,), 8, 1400, 397, 30),
    "large_mlp": Case((), (512, 256), 28, 10_000, 100, 4),
    "large_convnet": Case((16, 32), (64,), 28, 5_000, 100, 4),
}
JOBS = {
    "laplace": ("ours", "laplace_torch", "curvlinops"),
    "influence": ("ours", "kronfluence", "curvlinops"),
}
WRONG_SHARE, DAMPING = 0.05, 1e-3

flags.DEFINE_list("models", list(CASES), "Which models to run.")
flags.DEFINE_list("jobs", list(JOBS), "Which jobs.")
flags.DEFINE_list("contenders", ["ours", "laplace_torch", "kronfluence", "curvlinops"], "Who runs.")
flags.DEFINE_integer("limit", 15, "The seconds that one call may take.")
FLAGS = flags.FLAGS


def model_of(case: Case) -> Any:
    layers = [keras.Input((case.side, case.side, 1))]
    for count in case.filters:
        layers.append(keras.layers.Conv2D(count, 3, padding="same", activation="relu"))
        layers.append(keras.layers.MaxPooling2D())
    hidden = [keras.layers.Dense(count, "relu") for count in case.units]
    model = keras.Sequential([*layers, keras.layers.Flatten(), *hidden, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _enlarged(images: np.ndarray, random: Any) -> np.ndarray:
    """To 28×28, each with its own shift and noise."""
    grown = np.array([ndimage.zoom(image[..., 0], 3, order=1) for image in images])
    margins = random.randint(5, size=(len(images), 2))
    shifted = [np.pad(each, np.c_[margin, 4 - margin]) for each, margin in zip(grown, margins)]
    return np.float32(shifted + 0.1 * random.randn(len(images), 28, 28))[..., None]


def _trained(case: Case) -> list[np.ndarray]:
    """Which rows are wrong; x, y, the test rows and their logits; and then the weights."""
    (images, labels), random = digits.load(), np.random.RandomState(0)
    rows = np.arange(case.rows) % digits.TRAINING_ROWS
    x, y, test = images[rows], labels[rows], images[digits.TRAINING_ROWS :][: case.test_rows]
    if case.side == 28:
        x, test = _enlarged(x, random), _enlarged(test, random)
    wrong = random.choice(case.rows, round(WRONG_SHARE * case.rows), replace=False)
    y[wrong] = (y[wrong] + random.randint(1, 10, len(wrong))) % 10
    keras.utils.set_random_seed(0)
    model = model_of(case)
    model.fit(x, y, batch_size=64, epochs=case.epochs, verbose=0)
    return [wrong, x, y, test, np.asarray(model(test)), *model.get_weights()]


def cached(name: str) -> list[np.ndarray]:
    """Any change to this file trains the model again."""
    version = hashlib.sha256(pathlib.Path(__file__).read_bytes()).hexdigest()[:8]
    file = ROOT / "runs" / "uncertainty" / f"{name}-{version}.npz"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, *_trained(CASES[name]))
    return list(np.load(file).values())


def ours(request: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    (name, job, damping, limit), (x, y, test, _, *weights) = json.loads(request), arrays
    model = model_of(CASES[name])
    model.set_weights(weights)

    def laplace() -> np.ndarray:
        fitted = hvp_tf.keras.Laplace(model, x, y)
        return np.r_[fitted.prior, np.ravel(fitted.predict(test).variance)]

    def influence() -> np.ndarray:
        return hvp_tf.keras.influence(model, x, y, damping=damping)

    return lambda: twice({"laplace": laplace, "influence": influence}[job], limit)


def _run(contender: str, name: str, job: str, arrays: Sequence[Any]) -> tuple[np.ndarray, str]:
    module, python = ("", sys.executable) if contender == "ours" else ("_peer", PYTHON)
    request = json.dumps([name, job, DAMPING, FLAGS.limit])
    try:
        peer = Peer(f"benchmarks.uncertainty{module}", contender, request, arrays, python)
    except json.JSONDecodeError:
        return np.array("its process died"), "–"
    peer.close()
    return peer.result, f"{peer.peak_mebibytes:.0f}"


def compare(name: str, job: str) -> None:
    wrong, *arrays = cached(name)
    own_times = own_values = None
    for contender in (each for each in JOBS[job] if each in FLAGS.contenders):
        result, peak = _run(contender, name, job, arrays)
        title, ratios, agreement = (name, contender.replace("_", "-")), "–", ("–", "–")
        if result.dtype.kind == "U":
            reason = str(result)
            if reason == OUT_OF_TIME:
                reason = f"over {FLAGS.limit}"
                if own_times is not None:
                    ratios = " / ".join(f"over {each:.1f}" for each in FLAGS.limit / own_times)
            print_row(*title, reason, ratios, peak, "–", *agreement)
            continue
        times, values = result[:2], result[2:]
        if job == "laplace":
            quality, values = f"{values[0]:.3g}", values[1:]
        else:
            quality = f"{np.isin(wrong, np.argsort(-values)[: len(wrong)]).mean():.1%}"
        if contender == "ours":
            own_times, own_values = times, values
        elif own_times is not None:
            ratios = " / ".join(f"**{each:.2f}**" for each in times / own_times)
            scale = np.median(values / own_values)
            agreement = f"{spearmanr(values, own_values)[0]:.3f}", f"{scale:.2f}"
        print_row(*title, f"{times[0]:.2f} / {times[1]:.2f}", ratios, peak, quality, *agreement)


def main(_: Sequence[str]) -> None:
    for job in FLAGS.jobs:
        quality = "Prior" if job == "laplace" else "Wrong labels found"
        costs = "First / second call, s", "Times as long as ours", "Peak, MiB"
        agreement = "Rank correlation with ours", "Median ratio to ours"
        print_row("Model", job.capitalize(), *costs, quality, *agreement, is_header=True)
        for name in FLAGS.models:
            compare(name, job)


if __name__ == "__main__":
    app.run(main)
