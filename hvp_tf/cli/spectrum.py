"""Measures the Hessian of a saved model's loss on some data, with no model code."""

from __future__ import annotations

import argparse

from hvp_tf.cli import options as shared


def describe(parser: argparse.ArgumentParser) -> None:
    shared.add_checkpoint(parser)
    add = parser.add_argument
    add(
        "--loss",
        metavar="NAME",
        help="a scalar tensor, or a loss of Keras's; by default the compiled one",
    )
    add("--data", metavar="FILE.npz", help="an array for each input, under its name, or x and y")
    add("--batch_size", type=int, help="cuts the arrays along their first axis")
    add(
        "--reduction",
        choices=("mean", "sum"),
        help="of the batches' losses, where the loss cannot be cut exactly",
    )
    add("--variables", default="", metavar="SCOPE", help="only trainable variables named so")
    add("--top", type=int, default=5, help="how many of the largest eigenvalues (5)")
    add("--products", type=int, default=100, help="for each trace; a layer often needs fewer (100)")
    add("--no_layers", action="store_true", help="skips each layer's own figures")
    add("--top_only", action="store_true", help="skips all but the largest eigenvalues")
    add("--no_check", action="store_true", help="skips the test of the products against values")
    add("--seed", type=int, default=0)
    add("--out", default="spectrum", metavar="STEM", help="writes STEM.json and STEM.png")


def run(options: argparse.Namespace) -> int:
    from hvp_tf.cli import survey

    survey.run(options)
    return 0
