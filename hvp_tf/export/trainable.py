"""A graph that a program without Python can train, by running ops with known names."""

from __future__ import annotations

from typing import Any, Mapping

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError, cause
from hvp_tf.export import formats, graph_defs, loading, writing
from hvp_tf.export.ends import Ends, ExportError, check_self_contained
from hvp_tf.export.paths import as_path
from hvp_tf.export.saving import sample_feed
from hvp_tf.graph.effects import VARIABLES
from hvp_tf.graph.layout import collected_variables
from hvp_tf.graph.walk import needed
from hvp_tf.runtime.initialize import table_initializers

_OPS = ("train", "init", "save", "save/Const", "save/control_dependency", "save/restore_all")


def save_trainable(
    path: Any,
    inputs: Mapping[str, tf.Tensor],
    outputs: Mapping[str, tf.Tensor],
    *,
    train_op: Any,
    samples: Mapping[Any, Any] | None = None,
) -> None:
    """Writes a GraphDef with the ops `init` and `train`, and a saver, but no trained values.

    To save or restore, feed a path to `save/Const`, and run `save/control_dependency` or
    `save/restore_all`. The checkpoints are interchangeable with the Python model's. Before the new
    file replaces an older one, it is loaded and initialised, and trained for one step on any
    `samples`.
    """
    path = as_path(path)
    ends = Ends.checked(inputs, outputs, _OPS)
    updates = [getattr(each, "op", each) for each in tf.nest.flatten(train_op)]
    if not updates or not all(
        isinstance(op, tf.Operation) and op.graph is ends.graph for op in updates
    ):
        raise InputTypeError(f"train_op must be ops of the outputs' graph, got {train_op!r}.")
    for name, tensor in ends.inputs.items():
        if not tensor.op.type.startswith("Placeholder"):
            raise InputError(f"Input {name!r} of a trainable graph must be a placeholder.")
    writing.check_target(path, as_folder=False)
    feed = None if samples is None else sample_feed(ends, samples)

    with writing.staged(path, formats.as_file(_graph_def(ends, updates), path)) as draft:
        session = loading.open_any(draft).session  # type: ignore[attr-defined]
        try:
            session.run("init")
            if feed is not None:
                fetches = ["train", *(f"{name}:0" for name in ends.outputs)]
                session.run(fetches, {f"{name}:0": feed[t] for name, t in ends.inputs.items()})
        except tf.errors.OpError as error:
            raise ExportError(f"The trainable graph fails: {cause(error)}.") from None


def _graph_def(ends: Ends, updates: list[tf.Operation]) -> tf.GraphDef:
    roots = [*updates, *(tensor.op for tensor in (*ends.inputs.values(), *ends.outputs.values()))]
    variables, initializers = _state(ends.graph, roots)
    ops = needed([*roots, *initializers])
    check_self_contained(ops, ends.inputs.values(), "Name each in inputs.")
    clashes = [v.op.name for v in variables if v.op.name in (*ends.inputs, *ends.outputs, *_OPS)]
    if clashes:
        raise InputError(f"The names {clashes} are taken by variables. Choose others.")

    protos = [variable.to_proto() for variable in variables]
    snapshots = [ends.graph.as_graph_element(proto.snapshot_name).op for proto in protos]
    graph_def = graph_defs.cut(ends.graph, [*ops, *needed(snapshots)], shapes=True)
    with graph_defs.imported(graph_def).as_default() as graph:
        copies = list(map(compat.variable_from_proto, protos))
        saver = tf.train.Saver(copies, name="hvp_tf_saver", allow_empty=True).as_saver_def()
        if not saver:
            raise InputError("The outputs and train_op use no variable, so nothing can be trained.")
        find = graph.as_graph_element
        named = {find(tensor.op.name): name for name, tensor in ends.inputs.items()}
        named.update({tf.identity(find(t.name)).op: name for name, t in ends.outputs.items()})
        for name, members in (("train", updates), ("init", initializers)):
            with tf.control_dependencies([find(op.name) for op in members]):
                named[tf.no_op()] = name
        named[find(saver.filename_tensor_name).op] = "save/Const"
        named[find(saver.save_tensor_name).op] = "save/control_dependency"
        named[find(saver.restore_op_name)] = "save/restore_all"
    graph_def = graph_defs.cut(graph, needed(named))
    names = {n.name: n.name.replace("hvp_tf_saver/", "save/") for n in graph_def.node}
    names = {old: new for old, new in names.items() if old != new}
    graph_defs.rename(graph_def, {**names, **{op.name: name for op, name in named.items()}})
    return graph_def


def _state(graph: tf.Graph, roots: list[tf.Operation]) -> tuple[list[Any], list[tf.Operation]]:
    """The variables to keep, and the ops that set up all the state."""
    listed = collected_variables(graph)
    variables = {compat.variable_source(variable).op: variable for variable in listed}
    initializer_of = {op: variable.initializer for op, variable in variables.items()}
    initializer_of.update((op.inputs[0].op, op) for op in table_initializers(graph))
    # All of the model's, so that its own Saver can restore what the host saves.
    saved = collected_variables(graph, tf.GraphKeys.GLOBAL_VARIABLES)
    used = [compat.variable_source(variable).op for variable in saved]
    while True:
        ops = needed([*roots, *(initializer_of[op] for op in used)])
        before, used = used, [op for op in ops if op in initializer_of]
        if set(used) == set(before):
            break
    unlisted = [op.name for op in ops if op.type in VARIABLES and op not in variables]
    if unlisted:
        raise InputError(f"The variables {unlisted} must be in the global or local collection.")
    return [variables[op] for op in used if op in variables], [initializer_of[op] for op in used]
