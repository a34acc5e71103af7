"""What `hvp-tf spectrum` measures, prints and writes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import pathlib
import sys
from typing import Any

import numpy as np

import hvp_tf
from hvp_tf import compat, spectrum
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.checking.check import check_one_draw
from hvp_tf.cli import arrays, matching, sources
from hvp_tf.cli import options as shared
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError, cause
from hvp_tf.export.writing import staged
from hvp_tf.graph import effects
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.settings import check_count
from hvp_tf.graph.walk import ancestors, distinct, key
from hvp_tf.runtime.feeds import Feed, weighted
from hvp_tf.spectrum.plots import new_figure


class _Hessian(hvp_tf.Hessian):
    way_out = PLAIN_OPS


def run(options: argparse.Namespace) -> None:
    for name, least in (("top", 1), ("products", 4), ("seed", 0), ("batch_size", 1)):
        if getattr(options, name) is not None:
            check_count(getattr(options, name), f"--{name}", least=least)
    constants = shared.constants(options)
    data = arrays.read_arrays(options.data) if options.data else {}
    stem = pathlib.Path(options.out).expanduser()
    stem = stem.with_suffix("") if stem.suffix in (".json", ".png") else stem
    stem.parent.mkdir(parents=True, exist_ok=True)

    source = sources.open_source(options.checkpoint, options.meta_graph)
    with source.session([options.loss, *constants]) as session:
        graph = session.graph
        loss = sources.find_tensor(graph, options.loss)
        check_scalar(loss, "--loss", graph)
        fixed = {sources.find_tensor(graph, name): value for name, value in constants.items()}
        matched, ops = _matched(data, loss, fixed)
        used = {name: data[name] for name in matched}
        batches, rows = matching.cut({matched[n]: used[n] for n in used}, options.batch_size, graph)
        feeds = hvp_tf.Batches(
            [{**batch, **fixed} for batch in batches],
            weights=rows if options.reduction == "mean" else None,
            reduction=options.reduction,
        )
        try:
            session.run(tf.tables_initializer())
            first = next(iter(weighted(feeds, graph)))[0]
            warning = matching.crossed(matched, ops, first)
            if warning:
                print(warning, file=sys.stderr)
            hessian = _Hessian(loss, _variables(options.variables, ops, graph))
            bound = hessian.bind(feeds)
            _check_finite(bound, used)
            if not options.no_check:
                _check(hessian, first)
            _report(options, bound, stem)
        except tf.errors.OpError as error:
            raise InputError(f"The loss does not run on this data: {cause(error)}") from None


def _check(hessian: hvp_tf.Hessian, batch: Feed) -> None:
    report = check_one_draw(hessian, batch)
    if not report.ok:
        raise HvpError(f"{' '.join(report.problems)} To measure all the same, pass --no_check.")


def _check_finite(bound: Any, data: dict[str, Any]) -> None:
    v = np.ones(bound.shape[0])
    if not (np.isfinite(spectrum.loss_along(bound, v, [0])).all() and np.isfinite(bound @ v).all()):
        advice = " Look for NaN in the variables, and for a log, root or division at zero."
        raise InputError(
            f"The loss or its curvature is not finite.{matching.suspects(data) or advice}"
        )


def _matched(
    data: dict[str, Any], loss: tf.Tensor, fixed: dict[Any, Any]
) -> tuple[dict[str, tf.Tensor], list[tf.Operation]]:
    """The tensor that each array stands for, and the ops that are then left to run."""
    ops = ancestors([loss], set(map(key, fixed)))
    placeholders = [op for op in ops if op.type.startswith("Placeholder")]
    # Where a pipeline fed the model, the file stands in for its outputs.
    piped = [tensor for op in ops if effects.consumes_input(op) for tensor in op.outputs]
    matched = {**matching.match(data, placeholders), **{t.name: t for t in piped if t.name in data}}
    given = set(map(key, [*fixed, *matched.values()]))
    ops = ancestors([loss], given)
    read = distinct(t for op in ops for t in op.inputs if key(t) not in given)
    missing = [t for t in read if t.op.type == "Placeholder" or effects.consumes_input(t.op)]
    unused = [name for name in data if name not in matched]
    if missing:
        raise InputError(
            f"The loss needs {', '.join(f'{t.name} {t.shape}' for t in missing)}, and --data has "
            f"{unused or 'nothing'} left. Save arrays under those names, or give --constant "
            "NAME=VALUE."
        )
    rows = {name: data[name] for name in matched if data[name].ndim}
    if rows and not any(array.size for array in rows.values()):
        raise InputError(f"There are no rows to measure on.{matching.suspects(rows)}")
    if unused:
        print(f"The loss does not use the arrays {', '.join(unused)}.\n")
    return matched, ops


def _variables(scope: str, ops: list[tf.Operation], graph: tf.Graph) -> list[tf.Variable]:
    trainable = graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    running = set(ops)
    used = [v for v in trainable if compat.variable_source(v).op in running]
    chosen = [variable for variable in used if variable.name.startswith(scope)]
    if not chosen:
        names = [variable.op.name for variable in used]
        raise InputError(
            f"No variable that the loss uses starts with {scope!r}. Choose from {names}."
            if used
            else "The loss uses no trainable variable. Choose another --loss, or, in place of a "
            "frozen graph, the checkpoint that it was made from."
        )
    return chosen


def _report(options: argparse.Namespace, bound: Any, stem: pathlib.Path) -> None:
    size, seed = bound.shape[0], options.seed
    values, vectors = spectrum.eigenpairs(bound, min(options.top, size), seed=seed)
    density = spectrum.density(bound, seed=seed)
    total = spectrum.trace(bound, products=options.products, seed=seed)
    layers = {
        name: (
            block.shape[0],
            float(spectrum.eigenpairs(block, tolerance=1e-3, seed=seed)[0][0]),
            spectrum.trace(block, products=options.products, seed=seed),
        )
        for name, block in ({} if options.no_layers else spectrum.layers(bound)).items()
    }
    results = {
        "loss": float(spectrum.loss_along(bound, vectors[:, :1], [0])[0, 0]),
        "parameters": size,
        "eigenvalues": values[::-1].tolist(),
        "trace": dataclasses.asdict(total),
        "density": {"nodes": density.nodes.tolist(), "weights": density.weights.tolist()},
        "layers": {
            name: {"parameters": count, "eigenvalue": top, "trace": dataclasses.asdict(trace)}
            for name, (count, top, trace) in layers.items()
        },
    }
    largest = ", ".join(f"{value:.6g}" for value in values[::-1])
    print(f"Loss {results['loss']:.6g}. Largest eigenvalues: {largest}.")
    print(f"The density reaches down to {density.nodes.min():.3g}.\n")
    rows = [(name, f"{n:,}", f"{top:.4g}", trace) for name, (n, top, trace) in layers.items()]
    rows.append(("all", f"{size:,}", f"{values[-1]:.4g}", total))
    print(shared.table([("Layer", "Parameters", "Top eigenvalue", "Trace"), *rows]))
    files = {f"{stem}.json": json.dumps(results, indent=1).encode()}
    can_draw = importlib.util.find_spec("matplotlib")
    if can_draw:
        figure, picture = new_figure(3 if layers else 2), io.BytesIO()
        spectrum.plot_density(density, axes=figure.axes[0])
        spectrum.plot_loss(bound, vectors[:, :-4:-1], axes=figure.axes[1])
        if layers:
            spectrum.plot_layers({n: row[2] for n, row in layers.items()}, axes=figure.axes[2])
        figure.savefig(picture, format="png", dpi=120)
        files[f"{stem}.png"] = picture.getvalue()
    with contextlib.ExitStack() as stack:  # Neither replaces an old file until both are written.
        for name, content in files.items():
            stack.enter_context(staged(pathlib.Path(name), content))
    advice = "" if can_draw else " For a picture, install hvp-tf's plots extra."
    print(f"\nWrote {' and '.join(files)}.{advice}")
