"""Eigenvalues, traces and densities of a bound operator, or of any symmetric one of SciPy's."""

from hvp_tf.spectrum.blocks import dense, layers, loss_along
from hvp_tf.spectrum.eigen import eigenpairs
from hvp_tf.spectrum.hook import CurvatureHook
from hvp_tf.spectrum.plots import plot_density, plot_layers, plot_loss
from hvp_tf.spectrum.quadrature import Density, density, logdet
from hvp_tf.spectrum.traces import Estimate, diagonal, layer_traces, trace

__all__ = [  # noqa: RUF022 (grouped by purpose)
    "eigenpairs",
    "trace",
    "diagonal",
    "logdet",
    "Estimate",
    "density",
    "Density",
    "dense",
    "layers",
    "layer_traces",
    "loss_along",
    # Pictures and logs
    "plot_density",
    "plot_layers",
    "plot_loss",
    "CurvatureHook",
]
