"""The layer class behind `slim.batch_norm`, which TensorFlow no longer has."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import tf_slim

from hvp_tf.compat import tf
from hvp_tf.errors import HvpError

# Of the real layer: in tf-keras, in TensorFlow 2.13 to 2.15, and before.
_HOMES = ("tf_keras.src", "keras.src", "keras")
_VARIABLES = ("beta", "gamma", "moving_mean", "moving_variance")


def BatchNormalization(**options: Any) -> Any:
    if not (options["renorm"] or options["adjustment"]):
        return _ThroughSlim(options)
    for home in _HOMES:
        with contextlib.suppress(ImportError):
            layers = importlib.import_module(f"{home}.legacy_tf_layers.normalization")
            return layers.BatchNormalization(**options)
    raise HvpError("batch_norm's renorm and adjustment need the tf-keras package. Install it.")


class _ThroughSlim:
    """Sends the call to slim's own batch norm, which it uses for other update collections."""

    beta = gamma = None

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def apply(self, inputs: tf.Tensor, training: Any) -> tf.Tensor:
        options, scope = self._options, self._options["_scope"]
        with tf.variable_scope(
            scope, custom_getter=self._variable, auxiliary_name_scope=False
        ) as own:
            # Past arg_scope, whose activation and collections the caller is about to apply.
            return tf_slim.batch_norm.__wrapped__(
                inputs,
                decay=options["momentum"],
                param_initializers={name: options[f"{name}_initializer"] for name in _VARIABLES},
                updates_collections=[tf.GraphKeys.UPDATE_OPS],
                is_training=training,
                data_format="NCHW" if options["axis"] == 1 else "NHWC",
                scope=own,
                **{
                    name: options[name]
                    for name in ("center", "scale", "epsilon", "trainable", "fused")
                },
            )

    def _variable(self, getter: Any, name: str, **arguments: Any) -> tf.Variable:
        role = name.rpartition("/")[2]
        arguments["regularizer"] = self._options.get(f"{role}_regularizer")
        setattr(self, role, getter(name, **arguments))
        return getattr(self, role)
