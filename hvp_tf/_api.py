"""Where the top-level names come from."""

from hvp_tf import compat as _compat
from hvp_tf.autodiff.derivatives import flat_gradient, hvp
from hvp_tf.autodiff.per_example import per_example_gradients
from hvp_tf.checking.check import CheckReport, check
from hvp_tf.curvature.empirical_fisher import EmpiricalFisher
from hvp_tf.curvature.finite_difference import FiniteDifference
from hvp_tf.curvature.fisher import Fisher
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.curvature.jacobian import Jacobian
from hvp_tf.curvature.kronecker import Kronecker
from hvp_tf.curvature.product import Route
from hvp_tf.curvature.solving import Inverse, cg
from hvp_tf.errors import HvpError, UnsupportedOpError
from hvp_tf.optimize.hessian_free import HessianFree
from hvp_tf.optimize.levenberg_marquardt import LevenbergMarquardt
from hvp_tf.optimize.report import CostCase, Reason, StepReport
from hvp_tf.optimize.trust_region import TrustRegion
from hvp_tf.runtime.feeds import Batches
from hvp_tf.runtime.function import compile_function
from hvp_tf.runtime.initialize import Initializer, initialize_uninitialized
from hvp_tf.runtime.params import Activations, FlatParams
from hvp_tf.solvers.solution import Solution, Status

_compat.hide_from_autograph(globals())
