"""Finds wrong labels among the digits, and the training rows that most affect one prediction."""

from __future__ import annotations

import pathlib
from typing import Sequence

import digits
import keras
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import hvp_tf

flags.DEFINE_integer("wrong", 30, "Training labels to spoil.", lower_bound=1, upper_bound=1000)
flags.DEFINE_integer("epochs", 30, "Of training.", lower_bound=1)
flags.DEFINE_bool("exact", False, "Invert the Gauss-Newton matrix, and not its approximation.")
flags.DEFINE_string("out", "runs/influence.png", "The picture.")
FLAGS = flags.FLAGS
SHOWN = 8


def trained(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input(images.shape[1:]), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss)
    model.fit(images, labels, epochs=FLAGS.epochs, verbose=0)
    return model


def draw(images: np.ndarray, labels: np.ndarray, strips: dict[str, Sequence[int]]) -> None:
    figure = Figure(figsize=(1.1 * SHOWN, 1.7 * len(strips)), tight_layout=True)
    for line, (title, rows) in zip(figure.subplots(len(strips), SHOWN), strips.items()):
        line[0].text(0, 1.35, title, transform=line[0].transAxes, in_layout=False)
        for axes, row in zip(line, rows):
            axes.imshow(images[row, :, :, 0], cmap="gray_r")
            axes.set_title(f"Label {labels[row]}", fontsize=9)
            axes.axis("off")
    pathlib.Path(FLAGS.out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(FLAGS.out, dpi=110)


def main(_: Sequence[str]) -> None:
    keras.utils.set_random_seed(0)
    (images, labels), count = digits.load(), digits.TRAINING_ROWS
    wrong = np.random.choice(count, FLAGS.wrong, replace=False)
    labels[wrong] = (labels[wrong] + np.random.randint(1, 10, FLAGS.wrong)) % 10
    x, y = images[:count], labels[:count]
    model = trained(x, y)

    suspects = np.argsort(-hvp_tf.keras.influence(model, x, y, exact=FLAGS.exact))
    found = np.isin(suspects[: FLAGS.wrong], wrong).sum()
    print(f"Of the {FLAGS.wrong} rows with the most self-influence, {found} have a wrong label.")

    logits = np.array(model(images[count:]))
    worst = count + np.argmax(logits.max(1) - logits[np.arange(len(logits)), labels[count:]])
    query = images[[worst]], labels[[worst]]
    (rises,) = hvp_tf.keras.influence(model, x, y, queries=query, exact=FLAGS.exact)
    harmful = np.argsort(rises)[: SHOWN - 1]
    print(f"The worst test row is a {labels[worst]}. Its loss would change most without these:")
    for row in harmful:
        print(f"Row {row:4}, label {y[row]}: {rises[row]:+.3f}")
    strips = {"Most self-influence": suspects, "A test row, and what harms it": [worst, *harmful]}
    draw(images, labels, strips)
    print(f"The picture is {FLAGS.out}.")


if __name__ == "__main__":
    app.run(main)
