"""tf-slim, patched for current TensorFlow: `from legacy_compat import slim`.

The patches go into tf-slim's own modules, so they also apply to a plain `import tf_slim`.
TensorFlow is not changed.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

import tf_slim

from hvp_tf.compat import tf
from legacy_compat.slim._batch_norm import BatchNormalization

# What tf-slim still looks for in the TensorFlow modules that it imports under these names.
_MOVED = {
    "array_ops": {"stack": tf.stack, "unstack": tf.unstack},
    "control_flow_ops": {
        "Assert": tf.Assert,
        "case": tf.case,
        "cond": tf.cond,
        "while_loop": tf.while_loop,
    },
    "ops": {"IndexedSlices": tf.IndexedSlices, "Tensor": tf.Tensor},
    "framework_ops": {"Tensor": tf.Tensor},
    "variable_scope": {"variable": tf.Variable},
    "normalization_layers": {"BatchNormalization": BatchNormalization},
}


class _Supplemented:
    """A module, with some names added."""

    def __init__(self, module: types.ModuleType, names: dict[str, Any]) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _mend(module: types.ModuleType) -> None:
    for alias, names in _MOVED.items():
        imported = vars(module).get(alias)
        if isinstance(imported, types.ModuleType) and imported.__name__.startswith("tensorflow"):
            missing = {name: value for name, value in names.items() if name not in vars(imported)}
            if missing:
                setattr(module, alias, _Supplemented(imported, missing))


importlib.import_module("tf_slim.losses.metric_learning")  # tf_slim itself does not load it.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("tf_slim."):
        _mend(_module)

__all__ = [name for name in dir(tf_slim) if not name.startswith("_") and name != "nets"]


def __getattr__(name: str) -> Any:
    if name == "nets":
        return importlib.import_module("legacy_compat.slim.nets")
    return getattr(tf_slim, name)
