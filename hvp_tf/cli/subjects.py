"""What `hvp-tf spectrum` is asked to measure: a Hessian and its data, from each kind of file."""

from __future__ import annotations

import argparse
import contextlib
import pathlib
import sys
from typing import Any, Dict, Iterator, NamedTuple

import numpy as np

import hvp_tf
from hvp_tf import compat
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.cli import keras_files, matching, signatures, sources
from hvp_tf.cli import options as shared
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.errors import InputError
from hvp_tf.graph import effects
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.walk import ancestors, distinct, key
from hvp_tf.keras.binding import operator_of
from hvp_tf.keras.data import batches as keras_batches
from hvp_tf.runtime.feeds import weighted

Arrays = Dict[str, np.ndarray]


class Subject(NamedTuple):
    hessian: Curvature
    batches: hvp_tf.Batches
    first: Any
    # Those that the batches hold.
    arrays: Arrays


class _Hessian(hvp_tf.Hessian):
    way_out = PLAIN_OPS


@contextlib.contextmanager
def opened(options: argparse.Namespace, data: Arrays) -> Iterator[Subject]:
    path, constants = pathlib.Path(options.checkpoint).expanduser(), shared.constants(options)
    if keras_files.is_keras_file(path):
        model = keras_files.load_model(path, compiled=not options.loss)
        if not (options.loss or getattr(model, "loss", None) or model.losses):
            raise InputError(f"{path} was saved with no loss. {signatures.NAME_A_LOSS}")
        loss = options.loss and signatures.keras_loss(options.loss)
        hessian = operator_of(model, loss=loss, matrix="hessian", training=False)
        yield _eager(options, hessian, data, *keras_files.arguments(model, data))
        return
    source = sources.open_source(options.checkpoint, options.meta_graph)
    if source.meta_graph.HasField("object_graph_def") and not compat.IS_TF1:
        loss, variables, *given = signatures.loss_of(source, options.loss, data)
        yield _eager(options, _Hessian(loss, variables), data, *given)
        return
    if not options.loss:
        raise InputError("Name the loss with --loss. `hvp-tf inspect` lists the tensors.")
    with source.session([options.loss, *constants]) as session:
        yield _in_graph(options, data, constants, session)


def _eager(
    options: argparse.Namespace, hessian: Curvature, data: Arrays, whole: Any, used: list[str]
) -> Subject:
    if options.constant or options.meta_graph:
        raise InputError(
            "--constant and --meta_graph are for TensorFlow 1's files. Leave them out."
        )
    _tell_unused([name for name in data if name not in used])
    named = dict(zip(hessian.params.names, hessian.params))
    chosen = _starting_with(options.variables, named)
    cut = keras_batches(whole[0], whole[1], whole[2], options.batch_size)
    cut = cut if isinstance(cut, list) else [cut]
    return Subject(
        hessian.block(chosen) if len(chosen) < len(named) else hessian,
        hvp_tf.Batches(cut, reduction=options.reduction),
        cut[0],
        {name: data[name] for name in used},
    )


def _in_graph(
    options: argparse.Namespace, data: Arrays, constants: dict[str, Any], session: tf.Session
) -> Subject:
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
    session.run(tf.tables_initializer())
    first = next(iter(weighted(feeds, graph)))[0]
    warning = matching.crossed(matched, ops, first)
    if warning:
        print(warning, file=sys.stderr)
    running, trainable = set(ops), graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    named = {v.op.name: v for v in trainable if compat.variable_source(v).op in running}
    return Subject(_Hessian(loss, _starting_with(options.variables, named)), feeds, first, used)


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
    _tell_unused(unused)
    return matched, ops


def _tell_unused(names: list[str]) -> None:
    if names:
        print(f"The loss does not use the arrays {', '.join(names)}.\n")


def _starting_with(scope: str, named: dict[str, tf.Variable]) -> list[tf.Variable]:
    chosen = [variable for name, variable in named.items() if f"{name}:0".startswith(scope)]
    if not chosen:
        raise InputError(
            f"No variable that the loss uses starts with {scope!r}. Choose from {list(named)}."
            if named
            else "The loss uses no trainable variable. Choose another --loss, or, in place of a "
            "frozen graph, the checkpoint that it was made from."
        )
    return chosen
