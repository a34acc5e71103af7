"""Initialises what a session has not initialised, and nothing else."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.effects import VARIABLES
from hvp_tf.graph.layout import collected_variables, plain_variables
from hvp_tf.graph.marks import Mark, has_mark, marked
from hvp_tf.graph.scopes import hoisted
from hvp_tf.graph.walk import post_order, producers
from hvp_tf.runtime import sessions

_KERAS_LOADERS = ("load_model", "load_weights", "set_weights")


@dataclasses.dataclass(eq=False)
class _State:
    """A variable or a lookup table."""

    source: tf.Tensor
    # None for one that the caller did not choose.
    initializer: tf.Operation | None = None
    variable: tf.Variable | None = None
    needs: list[_State] = dataclasses.field(default_factory=list)


def initialize_uninitialized(
    session: Any = None, variables: Iterable[Any] | None = None
) -> list[tf.Variable]:
    """Initialises those of the `variables` that have no value yet, and returns them.

    By default it covers all global and local variables, and the lookup tables. If weights were
    loaded for a Keras 3 variable, it gets those.
    """
    return Initializer(variables).run(session)


class Initializer:
    """`initialize_uninitialized` in two steps: `build` before finalising, and `run` after."""

    def __init__(self, variables: Iterable[Any] | None = None) -> None:
        self._variables = None if variables is None else plain_variables(variables)

    def build(self) -> Initializer:
        """Adds the ops that `run` needs, to the variables' graph or else the default one."""
        graph = self._variables[0].graph if self._variables else tf.get_default_graph()
        for state in self._states(graph):
            probe(state.source)
        return self

    def run(self, session: Any = None) -> list[tf.Variable]:
        """Initialises the variables that have no value yet, and returns them."""
        session = sessions.resolve(session, self._variables[0].graph if self._variables else None)
        unset = _unset(session, self._states(session.graph))
        _initialize(session, unset)
        return [state.variable for state in unset if state.variable is not None]

    def _states(self, graph: tf.Graph) -> list[_State]:
        """What was chosen, and then all else that its initialisers read."""
        variables, states = self._variables, {}
        if variables is None:
            variables = collected_variables(graph)
            for op in table_initializers(graph):
                states[op.inputs[0].op] = _State(op.inputs[0], op)
        for variable in variables:
            source = compat.variable_source(variable)
            initializer = _keras_load(source) or variable.initializer
            states[source.op] = _State(source, initializer, variable)

        def parents(op: tf.Operation) -> list[tf.Operation]:
            return [] if op in states else [*producers(op.inputs), *op.control_inputs]

        for state in list(states.values()):
            reached: list[tf.Operation] = post_order([state.initializer], parents)
            for op in reached:
                if op is not state.source.op and (op in states or op.type in VARIABLES):
                    state.needs.append(states.setdefault(op, _State(op.outputs[0])))
        return list(states.values())


def _keras_load(source: tf.Tensor) -> tf.Operation | None:
    """In a graph, Keras 3 makes the op that would load a trained weight, and never runs it."""

    def is_load(op: tf.Operation) -> bool:
        calls = compat.creation_stack(op) if op.type == "AssignVariableOp" else []
        return any(name in _KERAS_LOADERS and "keras" in file for file, _, name in calls)

    loads = set(filter(is_load, source.consumers()))
    return [op for op in source.graph.get_operations() if op in loads][-1] if loads else None


def missing(initializer: Initializer, session: Any) -> list[tf.Variable]:
    """The chosen variables that have no value."""
    chosen = [state for state in initializer._states(session.graph) if state.variable is not None]
    return [state.variable for state in _unset(session, chosen)]


def reset(initializer: Initializer, session: Any, feed: dict[Any, Any] | None = None) -> None:
    """Initialises the chosen variables, whether or not they have a value."""
    states = initializer._states(session.graph)
    chosen = [state for state in states if state.initializer is not None]
    others = [state for state in states if state.initializer is None]
    _initialize(session, [*chosen, *_unset(session, others)], feed)


def _unset(session: Any, states: list[_State]) -> list[_State]:
    answers = sessions.run(session, [probe(state.source) for state in states])
    return [state for state, is_set in zip(states, answers) if not is_set]


def _initialize(session: Any, states: list[_State], feed: dict[Any, Any] | None = None) -> None:
    """Takes one run for each level of initialisers that read variables."""
    waiting = [state for state in states if state.initializer is not None]
    lacking = set(states).difference(waiting)
    for state in waiting:
        for need in lacking.intersection(state.needs):
            raise InputError(
                f"The initializer of {state.source.name!r} reads {need.source.name!r}, which "
                "has no value and is not among the variables. List it too, or set it first."
            )
    while waiting:
        pending = set(waiting)
        level = {state for state in waiting if pending.isdisjoint(state.needs)} or {waiting[0]}
        sessions.run(session, [state.initializer for state in waiting if state in level], feed)
        waiting = [state for state in waiting if state not in level]


def table_initializers(graph: tf.Graph) -> list[tf.Operation]:
    listed = map(graph.as_graph_element, graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
    members = post_order(
        (getattr(each, "op", each) for each in listed),
        lambda op: op.control_inputs if op.type == "NoOp" else (),
    )
    return [op for op in members if op.type.startswith(("InitializeTable", "LookupTableImport"))]


def probe(source: tf.Tensor) -> tf.Tensor:
    """A tensor that is nonzero once `source` is initialised. The graph itself remembers it."""
    for op in source.consumers():
        if has_mark(op, Mark.PROBE):
            return op.outputs[0]
    with hoisted(source.graph, "Initializer"), tf.device(source.device or None):
        if source.op.type == "VarHandleOp":
            return marked(tf.raw_ops.VarIsInitializedOp(resource=source), Mark.PROBE)
        if source.op.type in VARIABLES:
            return marked(tf.raw_ops.IsVariableInitialized(ref=source), Mark.PROBE)
        size = tf.raw_ops.LookupTableSize if compat.is_ref(source) else tf.raw_ops.LookupTableSizeV2
        return marked(size(table_handle=source), Mark.PROBE)
