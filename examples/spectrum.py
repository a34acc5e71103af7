"""The Hessian's spectrum for a conv net on digits, before and after training."""

from __future__ import annotations

import pathlib
from typing import Any, Sequence

import digits
import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from matplotlib.figure import Figure

import hvp_tf
from hvp_tf import spectrum

flags.DEFINE_integer("steps", 600, "Steps of training, on 64 rows each.", lower_bound=0)
flags.DEFINE_integer("rows", digits.TRAINING_ROWS, "Rows to train on and measure.", lower_bound=1)
flags.DEFINE_integer("probes", 4, "Random vectors for each density.", lower_bound=1)
flags.DEFINE_string("out_dir", "runs/spectrum", "For the picture, the checkpoint and the data.")
FLAGS = flags.FLAGS


def measure(name: str, bound: Any, axes: Any) -> np.ndarray:
    values, vectors = spectrum.eigenpairs(bound, 3)
    total = spectrum.trace(bound, products=40, seed=0)
    print(f"{name}: largest eigenvalues {values[::-1].round(3)}, trace {total}")
    spectrum.plot_density(
        spectrum.density(bound, probes=FLAGS.probes, seed=0), axes=axes, label=name
    )
    return vectors


def main(_: Sequence[str]) -> None:
    folder = pathlib.Path(FLAGS.out_dir)
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = (array[: FLAGS.rows] for array in digits.load())
    figure = Figure(figsize=(12, 3.4), tight_layout=True)
    panels = figure.subplots(1, 3, gridspec_kw={"width_ratios": [5, 3, 3]})
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        model = digits.Classifier(convolutional=True)
        train = tf.train.MomentumOptimizer(0.03, 0.9).minimize(model.loss)
        saver = tf.train.Saver(save_relative_paths=True)
        hvp_tf.initialize_uninitialized()
        hessian, everything = hvp_tf.Hessian(model.loss, model.params), model.feed(images, labels)

        # It goes on answering for the parameters as they are now.
        before = hessian.bind(everything)
        for rows in np.random.RandomState(0).randint(len(labels), size=(FLAGS.steps, 64)):
            session.run(train, model.feed(images[rows], labels[rows]))
        after = hessian.bind(everything)

        measure("Before training", before, panels[0])
        spectrum.plot_loss(after, measure("After training", after, panels[0]), axes=panels[1])
        blocks = spectrum.layers(after).items()
        traces = {name: spectrum.trace(block, products=20, seed=0) for name, block in blocks}
        spectrum.plot_layers(traces, axes=panels[2], label="Trace after training")
        saver.save(session, str(folder / "model"))
    np.savez(folder / "digits.npz", images=images, labels=labels)
    figure.savefig(folder / "spectrum.png", dpi=100)
    print(f"The picture is {folder / 'spectrum.png'}. With no model code:")
    print(f"  hvp-tf spectrum {folder} --loss=loss --data={folder / 'digits.npz'}")


if __name__ == "__main__":
    app.run(main)
