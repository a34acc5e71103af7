"""What `hvp-tf spectrum` measures, prints and writes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import re
from typing import Any, Sequence

import numpy as np

from hvp_tf import spectrum
from hvp_tf.checking.check import check_first_batch
from hvp_tf.cli import arrays, matching, subjects
from hvp_tf.cli import options as shared
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.export.paths import AnyPath, as_path
from hvp_tf.export.writing import check_spared, check_target, staged
from hvp_tf.graph.settings import check_count
from hvp_tf.spectrum.plots import new_figure
from hvp_tf.spectrum.traces import layer_figures


def run(options: argparse.Namespace) -> None:
    for name, least in (("top", 1), ("products", 4), ("seed", 0), ("batch_size", 1)):
        if getattr(options, name) is not None:
            check_count(getattr(options, name), f"--{name}", least=least)
    data = arrays.ArrayFile(options.data) if options.data else None
    stem = re.sub(r"\.(json|png)$", "", str(as_path(options.out)))
    has_picture = not options.top_only and importlib.util.find_spec("matplotlib")
    outputs = [as_path(f"{stem}.{kind}") for kind in ("json", "png")[: 2 if has_picture else 1]]
    for output in outputs:
        check_spared(output, [data.path] if data else [])
        check_target(output, as_folder=False)

    try:
        with subjects.opened(options, data or {}, outputs) as subject:
            bound = subject.bound
            _check_finite(bound, subject.arrays)
            if not options.no_check:
                _check(subject)
            _report(options, bound, outputs)
    except tf.errors.OpError as error:
        raise InputError(f"The loss does not run on this data: {cause(error)}") from None


def _check(subject: subjects.Subject) -> None:
    report = check_first_batch(subject.bound)
    if not report.ok:
        raise HvpError(f"{' '.join(report.problems)} To measure all the same, pass --no_check.")


def _check_finite(bound: Any, data: subjects.Arrays) -> None:
    v = np.ones(bound.shape[0])
    if not (np.isfinite(spectrum.loss_along(bound, v, [0])).all() and np.isfinite(bound @ v).all()):
        advice = " Look for NaN in the variables, and for a log, root or division at zero."
        raise InputError(
            f"The loss or its curvature is not finite.{matching.suspects(data) or advice}"
        )


def _report(options: argparse.Namespace, bound: Any, outputs: Sequence[AnyPath]) -> None:
    size, seed = bound.shape[0], options.seed
    values, vectors = spectrum.eigenpairs(bound, min(options.top, size), seed=seed)
    loss = float(spectrum.loss_along(bound, vectors[:, :1], [0])[0, 0])
    largest = ", ".join(f"{value:.6g}" for value in values[::-1])
    print(f"Loss {loss:.6g}. Largest eigenvalues: {largest}.", flush=True)
    results = {"loss": loss, "parameters": size, "eigenvalues": values[::-1].tolist()}
    picture = None
    if not options.top_only:
        more, picture = _surveyed(options, bound, values, vectors)
        results.update(more)
    contents = [json.dumps(results, indent=1).encode(), picture or b""]
    with contextlib.ExitStack() as stack:  # Neither replaces an old file until both are written.
        for output, content in zip(outputs, contents):
            stack.enter_context(staged(output, content))
    advice = "" if picture or options.top_only else " For a picture, install hvp-tf's plots extra."
    print(f"\nWrote {' and '.join(map(str, outputs))}.{advice}")


def _surveyed(
    options: argparse.Namespace, bound: Any, values: np.ndarray, vectors: np.ndarray
) -> tuple[dict[str, Any], bytes | None]:
    """Prints the density's end and the layers. Returns their figures, and a picture if it can."""
    size, seed = bound.shape[0], options.seed
    density = spectrum.density(bound, seed=seed)
    layers: dict[str, Any] = {}
    if options.no_layers:
        total = spectrum.trace(bound, products=options.products, seed=seed)
    else:
        layers, total = layer_figures(bound, options.products, seed)
    results = {
        "trace": dataclasses.asdict(total),
        "density": {"nodes": density.nodes.tolist(), "weights": density.weights.tolist()},
        "layers": {
            name: {"parameters": count, "eigenvalue": top, "trace": dataclasses.asdict(trace)}
            for name, (count, top, trace) in layers.items()
        },
    }
    print(f"The density reaches down to {density.nodes.min():.3g}.\n")
    rows = [(name, f"{n:,}", f"{top:.4g}", trace) for name, (n, top, trace) in layers.items()]
    rows.append(("all", f"{size:,}", f"{values[-1]:.4g}", total))
    print(shared.table([("Layer", "Parameters", "Top eigenvalue", "Trace"), *rows]))
    if not importlib.util.find_spec("matplotlib"):
        return results, None
    figure, picture = new_figure(3 if layers else 2), io.BytesIO()
    spectrum.plot_density(density, axes=figure.axes[0])
    spectrum.plot_loss(bound, vectors[:, :-4:-1], axes=figure.axes[1])
    if layers:
        spectrum.plot_layers({n: row[2] for n, row in layers.items()}, axes=figure.axes[2])
    figure.savefig(picture, format="png", dpi=120)
    return results, picture.getvalue()
