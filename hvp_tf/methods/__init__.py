"""Methods over flat parameter vectors: optimizers, weight posteriors and populations.

They evaluate other parameter values on a copy of the graph, without writing the variables.
"""

from hvp_tf import compat as _compat
from hvp_tf.methods.bayesian_gradient_descent import BayesianGradientDescent
from hvp_tf.methods.blend import blend_variables, copy_variables
from hvp_tf.methods.diagonal_fisher import diagonal_fisher
from hvp_tf.methods.error_bound import error_bound
from hvp_tf.methods.evolution import EvolutionStrategy
from hvp_tf.methods.federated import aggregate_updates
from hvp_tf.methods.linearised import Prediction, linearised_predictions
from hvp_tf.methods.model_function import SplitModel
from hvp_tf.methods.monte_carlo import (
    binary_predictions,
    gaussian_predictions,
    noisy_loss,
    sign_predictions,
)
from hvp_tf.methods.nero import Nero
from hvp_tf.methods.nero_plus import NeroPlus
from hvp_tf.methods.objective import Objective
from hvp_tf.methods.parameter_noise import perturb_variables
from hvp_tf.methods.particles import gfsf_gradient, svgd_gradient
from hvp_tf.methods.population import evaluate_population
from hvp_tf.methods.reset import reset_optimizer, reset_variables
from hvp_tf.methods.wrapper import OptimizerWrapper

__all__ = [  # noqa: RUF022 (grouped by purpose)
    # Moving parameters
    "copy_variables",
    "blend_variables",
    "perturb_variables",
    "reset_variables",
    "reset_optimizer",
    "SplitModel",
    "Objective",
    # Optimizers
    "OptimizerWrapper",
    "Nero",
    "NeroPlus",
    "svgd_gradient",
    "gfsf_gradient",
    # Weight posteriors
    "BayesianGradientDescent",
    "diagonal_fisher",
    "gaussian_predictions",
    "binary_predictions",
    "sign_predictions",
    "noisy_loss",
    "linearised_predictions",
    "Prediction",
    "error_bound",
    # Populations
    "evaluate_population",
    "EvolutionStrategy",
    "aggregate_updates",
]

_compat.hide_from_autograph(globals())
