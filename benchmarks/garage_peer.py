"""garage's real optimizer, from its source release, without the rest of garage."""

from __future__ import annotations

import contextlib
import importlib
import pathlib
import sys
import types
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

SOURCE = pathlib.Path(__file__).resolve().parents[1] / ".downloads" / "garage-2021.3.0"
OPTIMIZERS = "garage.tf.optimizers.conjugate_gradient_optimizer"
MISSING = "garage's source release is not downloaded. Run `make peers`."


@contextlib.contextmanager
def importable() -> Iterator[dict[str, Any]]:
    """Within this, garage's self-contained modules import. Gives its packages, by name."""
    if not SOURCE.exists():
        raise FileNotFoundError(MISSING)
    # The packages' own __init__ files import gym, ray and more. Empty ones lead to the same files.
    modules: dict[str, Any] = {"dowel": types.SimpleNamespace(logger=types.SimpleNamespace(log=id))}
    for name in ("garage", "garage.np", "garage.tf", "garage.tf.models", "garage.tf.optimizers"):
        modules[name] = types.ModuleType(name)
        modules[name].__path__ = [str(SOURCE.joinpath("src", *name.split(".")))]
    sys.modules.update(modules)
    try:
        for name in ("garage.np", "garage.tf"):
            functions = vars(importlib.import_module(f"{name}._functions"))
            vars(modules[name]).update({k: v for k, v in functions.items() if k[0] != "_"})
        yield modules
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] in ("dowel", "garage")]:
            del sys.modules[name]


def load_optimizers() -> Any:
    """garage's module of conjugate-gradient classes, unchanged."""
    with importable():
        module: Any = importlib.import_module(OPTIMIZERS)
    module.np = types.SimpleNamespace(**{**vars(np), "cast": {"float32": np.float32}})  # NumPy 1's.
    return module


class Target:
    """What garage's optimizer asks of a policy."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables = list(variables)
        self._shapes = [variable.shape.as_list() for variable in variables]
        self._ends = np.cumsum([variable.shape.num_elements() for variable in variables])

    def get_params(self) -> list[tf.Variable]:
        return self._variables

    def get_param_values(self) -> np.ndarray:
        return np.concatenate([np.ravel(v) for v in tf.get_default_session().run(self._variables)])

    def set_param_values(self, flat: np.ndarray) -> None:
        # One run, where garage's own policies take one a variable.
        writes = [variable.initializer for variable in self._variables]
        feed = {op.inputs[1]: part for op, part in zip(writes, self.flat_to_params(np.array(flat)))}
        tf.get_default_session().run(writes, feed)

    def flat_to_params(self, flat: np.ndarray) -> list[np.ndarray]:
        return [
            part.reshape(shape) for part, shape in zip(np.split(flat, self._ends), self._shapes)
        ]
