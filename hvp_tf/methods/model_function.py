"""Splits the variables that a model function creates into parameters and constants."""

from __future__ import annotations

import os
from typing import Any, Callable

from hvp_tf import compat
from hvp_tf.checkpoint_files import latest_checkpoint, plain_prefix
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, cause
from hvp_tf.graph.layout import collected_variables
from hvp_tf.runtime import initialize, sessions
from hvp_tf.runtime.initialize import Initializer
from hvp_tf.runtime.params import FlatParams


class SplitModel:
    """Calls `function(*arguments, **options)` once, in the default graph, and sorts its variables.

    `outputs` is the function's result. `params` holds the trainable variables that the function
    created, and `constants` holds the others, such as moving statistics.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        graph = tf.get_default_graph()
        before = set(map(id, collected_variables(graph)))
        self.outputs = function(*arguments, **options)
        saved, local = (
            [variable for variable in collected_variables(graph, key) if id(variable) not in before]
            for key in (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
        )
        created = list({id(variable): variable for variable in (*saved, *local)}.values())
        trainable = set(map(id, collected_variables(graph, tf.GraphKeys.TRAINABLE_VARIABLES)))
        if trainable.isdisjoint(map(id, created)):
            raise InputError(
                "The function created no trainable variable. Is its scope reusing them?"
            )
        self.params = FlatParams(v for v in created if id(v) in trainable).build()
        self.constants = [variable for variable in created if id(variable) not in trainable]
        self._saved, self._saver = saved, tf.train.Saver(saved, allow_empty=True)
        self._all = Initializer(created).build()
        self._unsaved = Initializer(v for v in local if id(v) not in set(map(id, saved))).build()

    def initialize(self, session: Any = None, *, checkpoint: Any = None) -> None:
        """Initialises only this model's variables, or restores them from `checkpoint`.

        `checkpoint` is a checkpoint's prefix or folder.
        """
        session = sessions.resolve(session, self.params.graph)
        if checkpoint is None:
            return initialize.reset(self._all, session)
        path = os.fspath(checkpoint)
        path = (tf.io.gfile.isdir(path) and latest_checkpoint(path)) or path
        try:
            with plain_prefix(path) as plain:
                shapes = dict(tf.train.list_variables(plain))
        except (tf.errors.OpError, ValueError) as error:
            raise InputError(f"{path} is no checkpoint that can be read: {cause(error)}.") from None
        for name, shape in map(compat.checkpoint_entry, self._saved):
            if shapes.get(name) != shape:
                found = f"has it as {shapes[name]}" if name in shapes else "lacks it"
                raise InputError(
                    f"{name} has shape {shape}, but {path} {found}. Nothing was written."
                )
        definition = self._saver.saver_def
        if definition:
            with plain_prefix(path) as plain:
                feed = {definition.filename_tensor_name: plain}
                sessions.run(session, definition.restore_op_name, feed)
        initialize.reset(self._unsaved, session)
