"""What `hvp-tf spectrum` measures: a Hessian, bound to its data, from each kind of file."""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

import hvp_tf
from hvp_tf import compat
from hvp_tf.autodiff.differentiable import PLAIN_OPS
from hvp_tf.cli import cutting, keras_files, matching, signatures, sources
from hvp_tf.cli import options as shared
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.export.paths import AnyPath, as_path
from hvp_tf.export.writing import check_spared
from hvp_tf.graph import effects
from hvp_tf.graph.layout import check_scalar
from hvp_tf.graph.walk import ancestors, distinct, key
from hvp_tf.keras import batch as one
from hvp_tf.keras.binding import check_built
from hvp_tf.keras.data import Given, ModelData
from hvp_tf.keras.models import Weights
from hvp_tf.runtime.cutting import FEW_ROWS

Arrays = Mapping[str, np.ndarray]


class Subject(NamedTuple):
    bound: Any
    # Those that the batches hold.
    arrays: Arrays


class _Hessian(hvp_tf.Hessian):
    way_out = PLAIN_OPS


@contextlib.contextmanager
def opened(
    options: argparse.Namespace, data: Arrays, outputs: Sequence[AnyPath]
) -> Iterator[Subject]:
    """Raises first if one of the `outputs` would replace a file of the model's."""
    path, constants = as_path(options.checkpoint), shared.constants(options)
    is_keras = keras_files.is_keras_file(path)
    source = None if is_keras else sources.open_source(options.checkpoint, options.meta_graph)
    for output in outputs:
        check_spared(output, source.own_files() if source else [path])
    if source is None:
        yield _of_keras(options, path, data)
        return
    if source.meta_graph.HasField("object_graph_def") and not compat.IS_TF1:
        yield _of_signature(options, source, data)
        return
    if not options.loss:
        raise InputError("Name the loss with --loss. `hvp-tf inspect` lists the tensors.")
    with source.session([options.loss, *constants]) as session:
        yield _in_graph(options, data, constants, session)


def _of_keras(options: argparse.Namespace, path: AnyPath, data: Arrays) -> Subject:
    model = keras_files.load_model(path, compiled=not options.loss)
    if not (options.loss or getattr(model, "loss", None) or model.losses):
        raise InputError(f"{path} was saved with no loss. {signatures.NAME_A_LOSS}")
    loss = options.loss and signatures.keras_loss(options.loss)
    check_built(model)
    (x, y, weights), used = keras_files.arguments(model, data)
    arrays = _used(options, data, used)
    rows = ModelData(model, Given((x, y, weights), batch_size=options.batch_size))
    params = Weights(model)
    chosen = _starting_with(options.variables, dict(zip(params.names, params)))
    curvature = hvp_tf.keras.operator(model, loss=loss, variables=chosen)
    bound = curvature.bind(rows)
    if options.loss:
        signatures.check_outputs(options.loss, curvature.some_outputs(rows))
    return Subject(bound, arrays)


def _of_signature(options: argparse.Namespace, source: sources.Source, data: Arrays) -> Subject:
    loss, variables, whole, used = signatures.loss_of(source, options.loss, data)
    arrays, eager = _used(options, data, used), _Hessian(loss, variables)
    chosen = _starting_with(options.variables, dict(zip(eager.params.names, eager.params)))
    members = one.members(whole)
    few = one.take(whole, 0, FEW_ROWS) if one.rows_of(whole) else whole
    with eager.on(None, few) as (hessian, session, feed):
        twins = dict(zip(map(id, eager.params), hessian.params))
        params = [twins[id(variable)] for variable in chosen]
        bound = cutting.bound(
            options, _Hessian, hessian.loss, params, dict(zip(feed, members)), {}, session
        )
    return Subject(bound, arrays)


def _used(options: argparse.Namespace, data: Arrays, used: list[str]) -> Arrays:
    if options.constant or options.meta_graph:
        raise InputError(
            "--constant and --meta_graph are for TensorFlow 1's files. Leave them out."
        )
    _tell_unused([name for name in data if name not in used])
    return {name: data[name] for name in used}


def _in_graph(
    options: argparse.Namespace, data: Arrays, constants: dict[str, Any], session: tf.Session
) -> Subject:
    graph = session.graph
    loss = sources.find_tensor(graph, options.loss)
    check_scalar(loss, "--loss", graph)
    fixed = {sources.find_tensor(graph, name): value for name, value in constants.items()}
    matched, ops = _matched(data, loss, fixed)
    used = {name: data[name] for name in matched}
    feed = {matched[name]: used[name] for name in used}
    session.run(tf.tables_initializer())
    first = matching.cut(feed, options.batch_size, graph)[0][0]
    warning = matching.crossed(matched, ops, {**first, **fixed})
    if warning:
        print(warning, file=sys.stderr)
    running, trainable = set(ops), graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    named = {v.op.name: v for v in trainable if compat.variable_source(v).op in running}
    params = _starting_with(options.variables, named)
    return Subject(cutting.bound(options, _Hessian, loss, params, feed, fixed, session), used)


def _matched(
    data: Arrays, loss: tf.Tensor, fixed: dict[Any, Any]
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
