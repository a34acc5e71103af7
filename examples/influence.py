"""The training rows that most affect one prediction, by influence functions.

Removing training row i moves the fitted parameters by about H⁻¹·gᵢ / n, and so a test row's loss by
gᵢ·H⁻¹·g_test / n. One solve and one Jacobian product give that for every row at once.
"""

from __future__ import annotations

import pathlib
from typing import Sequence

import digits
import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from matplotlib.figure import Figure

import hvp_tf

flags.DEFINE_integer("row", None, "The test row to explain. [the worst read]", lower_bound=0)
flags.DEFINE_integer("steps", 40, "Hessian-free steps of training.", lower_bound=1)
flags.DEFINE_string("out", "runs/influence.png", "The picture.")
FLAGS = flags.FLAGS
SHOWN = 5


def draw(images: np.ndarray, titles: Sequence[str]) -> None:
    figure = Figure(figsize=(1.2 * len(titles), 1.8), tight_layout=True)
    for axes, image, title in zip(figure.subplots(1, len(titles)), images, titles):
        axes.imshow(image[:, :, 0], cmap="gray_r")
        axes.set_title(title, fontsize=9)
        axes.axis("off")
    pathlib.Path(FLAGS.out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(FLAGS.out, dpi=110)


def explain(session: tf.Session) -> None:
    (images, labels), count = digits.load(), digits.TRAINING_ROWS
    if (FLAGS.row or 0) >= len(labels) - count:
        raise app.UsageError(f"--row must be below {len(labels) - count}.")
    model = digits.Classifier(convolutional=False, weight_decay=1e-3)
    optimizer = hvp_tf.HessianFree(model.loss, model.params, outputs=model.logits)
    hvp_tf.initialize_uninitialized()
    training = model.feed(images[:count], labels[:count])
    for _ in range(FLAGS.steps):
        optimizer.step(training)

    losses = session.run(model.losses, model.feed(images[count:], labels[count:]))
    row = count + (int(losses.argmax()) if FLAGS.row is None else FLAGS.row)
    # Gauss-Newton stands for the Hessian: with the weight decay, it is positive definite.
    curvature = hvp_tf.GaussNewton(model.loss, model.params, outputs=model.logits)
    jacobian = hvp_tf.Jacobian(model.losses, model.params)
    slope = jacobian.bind(model.feed(images[[row]], labels[[row]])).T @ [1]
    solved = hvp_tf.Inverse(curvature, tolerance=1e-4).bind(training) @ slope
    influence = jacobian.bind(training) @ solved / count

    order = np.argsort(-influence)
    shown = [*order[:SHOWN], *order[: -SHOWN - 1 : -1]]
    print(f"Test row {row - count} is a {labels[row]}, with loss {losses[row - count]:.3f}.")
    print("Training row, label, and the change in that loss if the row were left out:")
    for index in shown:
        print(f"{index:6} {labels[index]:3} {influence[index]:+9.4f}")
    titles = [f"{labels[index]}: {influence[index]:+.2g}" for index in shown]
    draw(images[[row, *shown]], [f"Test {labels[row]}", *titles])
    print(f"The picture is {FLAGS.out}.")


def main(_: Sequence[str]) -> None:
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        explain(session)


if __name__ == "__main__":
    app.run(main)
