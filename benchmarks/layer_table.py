"""The table of layers of `hvp-tf spectrum`, beside a trace and an eigenvalue for each block.

Errors are true ones, from the dense Hessian: the root mean square over seeds, relative to the
layer's own figure. The last way gives the traces alone, from one set of products.
"""

from __future__ import annotations

import time
from typing import Any, Sequence

import keras
import numpy as np
from absl import app, flags
from sklearn.datasets import load_digits

import hvp_tf
from benchmarks.settings import print_row
from hvp_tf import spectrum
from hvp_tf.curvature.symmetric import Symmetric
from hvp_tf.spectrum.traces import layer_figures

FLAGS = flags.FLAGS
flags.DEFINE_integer("seeds", 5, "Runs of each way.")
flags.DEFINE_integer("rows", 512, "Of the digits.")
layers = keras.layers


def mlp(x: Any) -> Any:
    return layers.Dense(32, "tanh")(layers.Dense(32, "tanh")(layers.Flatten()(x)))


def convnet(x: Any) -> Any:
    for strides in (1, 2):
        x = layers.Conv2D(12, 3, strides, activation="relu")(x)
    return layers.Dense(24, "relu")(layers.Flatten()(x))


def residual(x: Any) -> Any:
    x = layers.Dense(14)(layers.Flatten()(x))
    for _ in range(11):
        x = x + 0.3 * layers.Dense(14)(layers.Dense(14, "relu")(x))
    return x


def trained_hessian(body: Any) -> Any:
    keras.utils.set_random_seed(0)
    digits, inputs = load_digits(), keras.Input((8, 8, 1))
    x, y = np.float32(digits.images[: FLAGS.rows, :, :, None] / 16), digits.target[: FLAGS.rows]
    model = keras.Model(inputs, layers.Dense(10)(body(inputs)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, jit_compile=False)
    model.fit(x, y, epochs=8, verbose=0)
    return hvp_tf.keras.bind(model, x, y)


class ProductsOnly(Symmetric):
    """Hides a matrix's structure."""

    def __init__(self, bound: Any) -> None:
        super().__init__(bound.dtype, bound.shape)
        self.multiply_rows = bound.multiply_rows


def block_by_block(bound: Any, seed: int) -> tuple[list[Any], list[float]]:
    blocks = [ProductsOnly(block) for block in spectrum.layers(bound).values()]
    spectrum.trace(ProductsOnly(bound), seed=seed)  # The table's last row.
    tops = [spectrum.eigenpairs(block, tolerance=1e-3, seed=seed)[0][0] for block in blocks]
    return [spectrum.trace(block, seed=seed) for block in blocks], tops


def command(bound: Any, seed: int) -> tuple[list[Any], list[float]]:
    rows = layer_figures(bound, 100, seed)[0].values()
    return [row[2] for row in rows], [row[1] for row in rows]


def shared(bound: Any, seed: int) -> tuple[list[Any], list[float]]:
    return list(spectrum.layer_traces(bound, seed=seed).values()), []


WAYS = {
    "Hutch++ and Lanczos on each block": block_by_block,
    "The command": command,
    "`layer_traces`": shared,
}


def compare(name: str, bound: Any) -> None:
    blocks = [np.float64(spectrum.dense(block)) for block in spectrum.layers(bound).values()]
    traces, tops = np.transpose([(np.trace(each), np.linalg.eigvalsh(each)[-1]) for each in blocks])
    multiply, counts = bound.multiply_rows, []
    bound.multiply_rows = lambda rows: counts.append(len(rows)) or multiply(rows)
    for way, measure in WAYS.items():
        counts.clear()
        began = time.perf_counter()
        found, their_tops = zip(*(measure(bound, seed) for seed in range(FLAGS.seeds)))
        seconds = (time.perf_counter() - began) / FLAGS.seeds
        both = [[(e.value - t, e.error) for e, t in zip(run, traces)] for run in found]
        true, stated = np.sqrt(np.mean(np.square(both), axis=0)).T / np.abs(traces)
        print_row(
            f"{name}, {len(blocks)} layers",
            way,
            f"{sum(counts) / FLAGS.seeds:,.0f}",
            f"{seconds:.2f}",
            *(f"{each:.2%}" for each in (np.median(true), true.max(), np.median(stated))),
            f"{np.abs(their_tops / tops - 1).max():.0e}" if their_tops[0] else "",
        )


def main(_: Sequence[str]) -> None:
    errors = "Trace error, median layer", "Worst layer", "Stated, median", "Eigenvalue error"
    print_row("Model", "Way", "Products", "Seconds", *errors, is_header=True)
    for body in (mlp, convnet, residual):
        compare(body.__name__, trained_hessian(body))


if __name__ == "__main__":
    app.run(main)
