"""Sets variables back to initial values."""

from __future__ import annotations

from typing import Any, Iterable

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.compile.copiers import replayed
from hvp_tf.errors import InputTypeError
from hvp_tf.graph.layout import plain_variables
from hvp_tf.graph.scopes import building
from hvp_tf.graph.stand_ins import stand_in
from hvp_tf.graph.walk import ancestors, post_order
from hvp_tf.methods.parts import assign_all


def reset_variables(variables: Iterable[Any]) -> tf.Operation:
    """An op that gives the variables fresh values from their initialisers.

    An initialiser that reads another of these variables sees that variable's new value.
    """
    chosen = {compat.variable_source(v).op: v for v in plain_variables(variables)}
    graph = next(iter(chosen)).graph if chosen else tf.get_default_graph()
    values = {op: variable.initializer.inputs[1] for op, variable in chosen.items()}
    needs = {op: [n for n in ancestors([value]) if n in chosen] for op, value in values.items()}
    with building(graph, "reset_variables"):
        for op in post_order(chosen, needs.__getitem__):
            if needs[op]:
                fresh = [(n.outputs[0], stand_in(n.outputs[0], values[n])) for n in needs[op]]
                (values[op],) = replayed([values[op]], fresh)
        return assign_all(list(chosen.values()), list(values.values()))


def reset_optimizer(optimizer: tf.train.Optimizer) -> tf.Operation:
    """An op that resets the optimizer's slots and other state, such as Adam's beta powers.

    Call this after `minimize`, which creates that state.
    """
    if not isinstance(optimizer, tf.train.Optimizer):
        raise InputTypeError(f"Expected a tf.train.Optimizer, got {optimizer!r}.")
    return reset_variables(optimizer.variables())
