"""Lists the inputs, outputs, variables and size of a checkpoint, a Keras model or an export."""

from __future__ import annotations

import argparse

from hvp_tf.cli.options import table


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="a checkpoint's folder, prefix or file, a Keras file, or an export"
    )


def run(options: argparse.Namespace) -> int:
    from hvp_tf.cli.contents import read_contents

    contents = read_contents(options.path)
    print(f"{contents.path}: {contents.kind}, {contents.size:,} bytes")
    for title, ports in contents.sections.items():
        rows = [
            (name, "any shape" if port.shape is None else list(port.shape), port.dtype)
            for name, port in ports.items()
        ]
        print(f"\n{title}:\n{table(rows, '  ') or '  none'}")
    if contents.missing_ops:
        kinds = ", ".join(contents.missing_ops)
        print(f"\nLeft out: all that needs the ops {kinds}, which this TensorFlow lacks.")
    return 0
