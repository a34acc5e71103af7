"""Where a folder's checkpoints are."""

from __future__ import annotations

import posixpath
import re

from hvp_tf.compat import tf


def in_folder(folder: str, named: str) -> str:
    """The folder's own copy of a checkpoint that its `checkpoint` file names.

    A plain `Saver` writes absolute paths there, which in a copied folder lead to the original.
    """
    return posixpath.join(folder, re.split(r"[/\\]", named)[-1])


def latest_checkpoint(folder: str) -> str | None:
    """The one that the `checkpoint` file names: elsewhere only if the folder has no copy of it."""
    state = tf.train.get_checkpoint_state(folder)
    paths = (
        [in_folder(folder, state.model_checkpoint_path), state.model_checkpoint_path]
        if state
        else []
    )
    return next(filter(tf.train.checkpoint_exists, paths), None)
