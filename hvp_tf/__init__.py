"""Hessian-vector products, solves and trust-region steps in a TensorFlow graph.

The names in `__all__` are the public API. The modules behind them are private.
"""

from hvp_tf.curvature.check import CheckReport, check
from hvp_tf.curvature.finite_difference import FiniteDifference
from hvp_tf.curvature.fisher import Fisher
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.curvature.product import Route
from hvp_tf.errors import HvpError, UnsupportedOpError
from hvp_tf.graph.derivatives import flat_gradient, hvp
from hvp_tf.optimize.report import Reason, StepReport
from hvp_tf.optimize.trust_region import TrustRegion
from hvp_tf.runtime.feeds import Batches
from hvp_tf.runtime.function import compile_function
from hvp_tf.runtime.initialize import Initializer, initialize_uninitialized
from hvp_tf.runtime.params import FlatParams
from hvp_tf.solvers.cg import cg
from hvp_tf.solvers.solution import Solution, Status

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022 (grouped by purpose)
    # Flat views
    "FlatParams",
    "flat_gradient",
    "hvp",
    # Curvature
    "Hessian",
    "GaussNewton",
    "Fisher",
    "FiniteDifference",
    "Route",
    "check",
    "CheckReport",
    # Solves and steps
    "cg",
    "Solution",
    "Status",
    "TrustRegion",
    "StepReport",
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
