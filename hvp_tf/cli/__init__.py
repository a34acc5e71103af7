"""The hvp-tf command. Each subcommand's module imports TensorFlow only once it runs."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from typing import Sequence

import hvp_tf
from hvp_tf.cli import export, inspect, launch, spectrum
from hvp_tf.errors import HvpError

_COMMANDS = {"launch": launch, "export": export, "inspect": inspect, "spectrum": spectrum}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hvp-tf", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=hvp_tf.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__
        module.describe(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    options = parser.parse_args(arguments)
    expected: tuple[type[Exception], ...] = (HvpError, OSError)
    if options.command != "launch":  # Whose tasks log as they would without it.
        _quieten_tensorflow()
        os.environ["KERAS_BACKEND"] = "tensorflow"
        from hvp_tf.compat import tf

        expected += (tf.errors.OpError,)  # As its file systems raise.
    try:
        return int(_COMMANDS[options.command].run(options))
    except expected as error:
        print(f"hvp-tf {options.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _quieten_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
