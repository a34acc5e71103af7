"""Errors that name an op, where the user made it, and the way out."""

from __future__ import annotations

import ast
import codecs
import contextlib
import math
import os
import re
import sys
from typing import Any, Iterator, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, UnsupportedOpError, cause
from hvp_tf.graph.marks import Mark, has_mark, mark

_MARK = "hvp_tf: "
_LIBRARIES = """
    hvp_tf keras keras_hub legacy_compat optree tensorflow tensorflow_core tensorflow_probability
    tf_keras tf_slim tree wrapt
"""


def _folder(file: str) -> str:
    return os.path.dirname(file) + os.sep


def _is_library(path: str) -> bool:
    python = _folder(contextlib.__file__)
    is_pythons = path.startswith(python) and "-packages" not in path[len(python) :]
    if is_pythons or path.startswith("<frozen") or "__autograph_generated" in path:
        return True
    files = [getattr(sys.modules.get(name), "__file__", None) or "" for name in _LIBRARIES.split()]
    return any(path.startswith(_folder(each)) for each in files if each.endswith("__init__.py"))


def describe(op: tf.Operation, site: tf.Operation | None = None) -> str:
    """Names `op`. `site` is the loop, branch or call of the user's graph that holds it."""
    text = f"{op.type} op {op.name!r}"
    if site is not None and op.graph is not site.graph:
        text, op = f"{text} inside {site.name!r}", site  # Function bodies keep no tracebacks.
    places = [place for place in compat.creation_stack(op) if not _is_library(place[0])]
    return "{} (created at {}:{})".format(text, *places[-1][:2]) if places else text


def refuse(op: tf.Operation, site: tf.Operation | None, reason: str) -> UnsupportedOpError:
    return UnsupportedOpError(f"Cannot replay {describe(op, site)}: {reason}")


def block_gradient(tensor: tf.Tensor, message: str) -> tf.Tensor:
    """`tensor`, but raising `message` if a gradient is ever taken through it."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor
    return tf.raw_ops.PreventGradient(input=tensor, message=_MARK + message)


def checked_one(is_sound: tf.Tensor, words: Sequence[Any], dtype: tf.DType) -> tf.Tensor:
    """A factor of 1, which raises `words` in a run where not all of `is_sound` is true.

    XLA drops assertions, so there it is NaN.
    """
    is_sound = tf.reduce_all(is_sound)
    one, nan = (tf.constant(value, dtype.base_dtype) for value in (1, math.nan))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_sound, data=list(words))]):
        return tf.where_v2(is_sound, one, nan)


def gate(is_sound: tf.Tensor, message: Any, dtype: tf.DType) -> tf.Tensor:
    """A `checked_one` that refuses a derivative. Copies that give only values have a plain 1."""
    factor = checked_one(is_sound, [_MARK + message], dtype)
    for op in (factor.op, *(each for each in factor.op.control_inputs if each.type == "Assert")):
        mark(op, Mark.GUARD)
    return factor


def is_gate(op: tf.Operation) -> bool:
    return op.type == "SelectV2" and has_mark(op, Mark.GUARD)


def guarded(tensor: tf.Tensor, is_sound: tf.Tensor, message: str) -> tf.Tensor:
    """`tensor`, but raising `message` where TensorFlow's kernel would fail, and XLA's would not."""
    guard = tf.raw_ops.Assert(condition=tf.reduce_all(is_sound), data=[_MARK + message])
    mark(guard, Mark.GUARD)
    with tf.control_dependencies([guard]):
        return tf.identity(tensor)


def is_guarded(op: tf.Operation) -> bool:
    """Whether `guarded` made `op`."""
    return any(has_mark(each, Mark.GUARD) for each in op.control_inputs) and op.type == "Identity"


def raise_if_guard(error: tf.errors.OpError) -> None:
    """Raises a guard's message as a refusal, if that is what stopped a run."""
    quoted = re.search(rf"\[{_MARK}(.*)\]", error.message)
    if quoted:
        raise UnsupportedOpError(codecs.escape_decode(quoted[1].encode())[0].decode()) from None


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    """Turns TensorFlow's complaints about a missing gradient into ours."""
    try:
        yield
    except HvpError:
        raise
    except Exception as error:  # Gradient functions raise whatever they like.
        quoted = re.search(f"b(['\"]){_MARK}.*\\1", str(error))
        if quoted:
            raise UnsupportedOpError(ast.literal_eval(quoted[0]).decode()[len(_MARK) :]) from None
        op = compat.op_being_differentiated(error)
        if op is None:
            raise
        raise UnsupportedOpError(
            f"Cannot differentiate through {describe(op)}: TensorFlow's gradient fails "
            f"({cause(error)}). Write that part of the model with other ops."
        ) from error
