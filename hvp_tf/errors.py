"""The library's own errors."""

import re


class HvpError(Exception):
    """Base of every error that hvp_tf raises itself."""

    # With any other constructor, an error that leaves a tf.function changes its type.
    __init__ = Exception.__init__


class UnsupportedOpError(HvpError):
    """The graph contains an op through which hvp_tf cannot compute a correct result."""


class InputError(HvpError, ValueError):
    """An argument has a value that cannot be used."""


class InputTypeError(InputError, TypeError):
    """An argument is of the wrong kind, or there are too many or too few."""


class FinalizedGraphError(HvpError, RuntimeError):
    """Ops were needed after the graph had been finalised."""


def cause(error: BaseException) -> str:
    """The line of another library's error that says what went wrong, without its stack."""
    text = str(getattr(error, "message", None) or error)
    skipped = r"Graph execution error|Detected at|Node: |Original stack|\d+ root error|From /job"
    lines = re.findall(rf"^(?!{skipped})(?:  \(0\) )?(\S.*)", text, re.MULTILINE)
    return str(lines[0][:300].rstrip(". ")) if lines else type(error).__name__
