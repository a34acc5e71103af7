"""Hessian-vector products, solves and trust-region steps in a TensorFlow graph.

The names in `__all__` are the public API. The modules behind them are private.
"""

import importlib
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from hvp_tf._api import *

__version__ = "0.1.0"

_PACKAGES = ("distributed", "export", "heads", "keras", "methods", "spectrum")

__all__ = [  # noqa: RUF022 (grouped by purpose)
    # Flat views
    "FlatParams",
    "Activations",
    "flat_gradient",
    "per_example_gradients",
    "hvp",
    # Curvature
    "Hessian",
    "GaussNewton",
    "Fisher",
    "EmpiricalFisher",
    "FiniteDifference",
    "Jacobian",
    "Inverse",
    "Kronecker",
    "Route",
    "check",
    "CheckReport",
    # Solves and steps
    "cg",
    "Solution",
    "Status",
    "TrustRegion",
    "HessianFree",
    "LevenbergMarquardt",
    "StepReport",
    "CostCase",
    "Reason",
    # Sessions
    "Batches",
    "compile_function",
    "initialize_uninitialized",
    "Initializer",
    # Errors
    "HvpError",
    "UnsupportedOpError",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the hvp-tf command decides whether and how TensorFlow starts.
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}._api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> List[str]:
    return [*__all__, *_PACKAGES]
