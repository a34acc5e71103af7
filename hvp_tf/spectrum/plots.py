"""Pictures. Each draws on `axes`, or on a new figure, and returns the figure."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from hvp_tf.errors import HvpError
from hvp_tf.spectrum.blocks import loss_along
from hvp_tf.spectrum.quadrature import Density
from hvp_tf.spectrum.traces import Estimate


def new_figure(panels: int = 1) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise HvpError("Plots need matplotlib. Install hvp-tf's plots extra.") from None
    figure = Figure(figsize=(4.6 * panels, 3.4), tight_layout=True)
    figure.subplots(1, panels)
    return figure


def plot_density(density: Density, *, axes: Any = None, label: str | None = None) -> Any:
    """The density on a log scale, where single outlying eigenvalues show beside the bulk."""
    axes = axes or new_figure().axes[0]
    grid, values = density.curve()
    # Below this lie only the tails of the smoothing.
    floor = max(values.max() * 1e-9, 1e-2 * values[np.abs(grid - density.nodes.max()).argmin()])
    floor = min([floor, *(line.get_ydata().min() for line in axes.lines)])
    axes.semilogy(grid, np.maximum(values, floor), label=label, linewidth=1.2)
    axes.set(xlabel="Eigenvalue", ylabel="Density")
    if label:
        axes.legend()
    return axes.figure


def plot_layers(values: Mapping[str, Any], *, axes: Any = None, label: str = "Trace") -> Any:
    """A bar for each layer's number or `Estimate`."""
    axes = axes or new_figure().axes[0]
    found = [v if isinstance(v, Estimate) else Estimate(v, 0) for v in values.values()]
    axes.barh(list(values), [each.value for each in found], xerr=[each.error for each in found])
    axes.invert_yaxis()
    axes.set(xlabel=label)
    axes.tick_params(axis="y", labelsize=min(9, 160 / len(found)))
    return axes.figure


def plot_loss(bound: Any, vectors: Any, *, radius: float = 1.0, axes: Any = None) -> Any:
    """The loss along each column of `vectors`, out to `radius` either way."""
    axes = axes or new_figure().axes[0]
    distances = np.linspace(-radius, radius, 21)
    columns = np.reshape(vectors, (len(vectors), -1))
    curvatures = np.einsum("ij,ij->j", columns, bound @ columns)
    for losses, curvature in zip(loss_along(bound, columns, distances).T, curvatures):
        axes.plot(distances, losses, label=f"curvature {curvature:.3g}")
    axes.set(xlabel="Distance along the eigenvector", ylabel="Loss")
    axes.legend()
    return axes.figure
