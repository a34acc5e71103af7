"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import json
from typing import Any

from hvp_tf.errors import InputError


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", help="a checkpoint's folder, prefix or file, or a saved model"
    )
    parser.add_argument("--meta_graph", metavar="FILE", help="its graph, if that lies elsewhere")
    parser.add_argument(
        "--constant",
        action="append",
        default=[],
        metavar="TENSOR=VALUE",
        help="a fixed value for a placeholder, such as is_training=false",
    )


def constants(options: argparse.Namespace) -> dict[str, Any]:
    values = {}
    for text in options.constant:
        name, _, value = text.partition("=")
        try:
            values[name] = json.loads(value.lower() if value.isalpha() else value)
        except ValueError:
            raise InputError(
                f"--constant takes TENSOR=VALUE, with a value like false, 1.0 or [1,2]; got {text}."
            ) from None
    return values


def table(rows: list[tuple[Any, ...]], indent: str = "") -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
