"""How sharp a Keras conv net's loss is, during training and layer by layer after it."""

from __future__ import annotations

import pathlib
from typing import Sequence

import keras
import numpy as np
from absl import app, flags
from sklearn.datasets import load_digits

import hvp_tf
from hvp_tf import spectrum

flags.DEFINE_integer("epochs", 10, "Of training.", lower_bound=1)
flags.DEFINE_integer("rows", 1024, "Digits to train on and measure.", lower_bound=1)
flags.DEFINE_string("out_dir", "runs/keras", "For the model and the data.")
FLAGS = flags.FLAGS


def classifier() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(8, 3, activation="relu", name="conv"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(10, "softmax", name="head"),
        ]
    )


def main(_: Sequence[str]) -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x, y = digits.images[: FLAGS.rows, :, :, None] / 16, digits.target[: FLAGS.rows]
    model = classifier()
    model.compile("adam", "sparse_categorical_crossentropy")
    callback = hvp_tf.keras.CurvatureCallback(x, y)
    model.fit(x, y, epochs=FLAGS.epochs, callbacks=[callback], verbose=2)

    hessian = hvp_tf.keras.bind(model, x, y)
    print("Largest eigenvalues:", spectrum.eigenpairs(hessian, 3)[0][::-1].round(3))
    for name, block in spectrum.layers(hessian).items():
        print(f"Trace of {name}: {spectrum.trace(block, seed=0)}")

    folder = pathlib.Path(FLAGS.out_dir)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.keras")
    np.savez(folder / "digits.npz", x=x, y=y)
    print("With no model code:")
    print(f"  hvp-tf spectrum {folder / 'model.keras'} --data={folder / 'digits.npz'}")


if __name__ == "__main__":
    app.run(main)
