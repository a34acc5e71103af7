"""Solves Burgers' equation with a physics-informed Keras network, and draws the result.

The equation is u_t + u·u_x = ν·u_xx, with u = −sin(πx) at t = 0 and u = 0 at x = ±1.
"""

from __future__ import annotations

import pathlib
from typing import Any, Sequence

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from matplotlib.figure import Figure

import hvp_tf

flags.DEFINE_float(
    "viscosity", 0.01 / np.pi, "ν. The less, the steeper the shock.", lower_bound=1e-3
)
flags.DEFINE_integer("points", 5000, "Where the equation is to hold.", lower_bound=1)
flags.DEFINE_integer("steps", 100, "The most to take.", lower_bound=1)
flags.DEFINE_string("out", "runs/burgers.png", "The picture.")
FLAGS = flags.FLAGS


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angles = np.pi * (x[..., None] - np.sqrt(4 * FLAGS.viscosity * t[..., None]) * nodes)
    heat = weights * np.exp(-np.cos(angles) / (2 * np.pi * FLAGS.viscosity))
    return -np.sum(np.sin(angles) * heat, -1) / np.sum(heat, -1)


def solve() -> Any:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(20, "tanh") for _ in range(3)]
    model = keras.Sequential([keras.Input([2]), *layers, keras.layers.Dense(1)])

    def residuals(x: tf.Tensor, t: tf.Tensor, edge: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([x, t])
                u = model(tf.concat([x, t], 1))
            u_x, u_t = inner.gradient(u, [x, t])
        inside = u_t + u * u_x - FLAGS.viscosity * outer.gradient(u_x, x)
        # So the two terms count alike, however many points each has.
        weight = (FLAGS.points / 200) ** 0.5
        return [inside, weight * (model(edge) + tf.sin(np.pi * edge[:, :1]))]

    random = np.random.RandomState(0)
    x, t = random.uniform(-1, 1, (FLAGS.points, 1)), random.uniform(0, 1, (FLAGS.points, 1))
    start = np.c_[np.linspace(-1, 1, 100), np.zeros(100)]
    walls = np.c_[np.repeat([-1, 1], 50), random.uniform(0, 1, 100)]
    optimizer = hvp_tf.LevenbergMarquardt(residuals, model.trainable_variables)
    for step in range(1, FLAGS.steps + 1):
        report = optimizer.step((x, t, np.r_[start, walls]))
        if step % 10 == 0 or not report.accepted:
            print(f"Step {step}: loss {report.loss_after:.3g}, {report.reason.name}")
        if not report.accepted:
            break
    return model


def main(_: Sequence[str]) -> None:
    model, (t, x) = solve(), np.meshgrid(np.linspace(0, 1, 101), np.linspace(-1, 1, 256))
    found, truth = model(np.c_[x.ravel(), t.ravel()]).numpy().reshape(x.shape), exact(x, t)
    print(f"Relative error {np.linalg.norm(found - truth) / np.linalg.norm(truth):.2g}")

    figure = Figure(figsize=(10, 3.4), tight_layout=True)
    field, cuts = figure.subplots(1, 2)
    figure.colorbar(field.pcolormesh(t, x, found, cmap="RdBu_r", shading="auto"), label="u")
    field.set(xlabel="t", ylabel="x", title="The network")
    for column in (25, 50, 100):
        cuts.plot(x[:, 0], found[:, column], label=f"t = {t[0, column]:g}")
        cuts.plot(x[:, 0], truth[:, column], "k:")
    cuts.set(xlabel="x", ylabel="u", title="Beside the exact solution, which is dotted")
    cuts.legend()
    pathlib.Path(FLAGS.out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(FLAGS.out, dpi=100)
    print(f"The picture is {FLAGS.out}.")


if __name__ == "__main__":
    app.run(main)
