"""Finds the first op at fault: its result has a wrong derivative, though its inputs do not."""

from __future__ import annotations

from typing import Any

from hvp_tf import compat
from hvp_tf.checking.examination import Examination
from hvp_tf.compat import tf
from hvp_tf.curvature.curvature import Curvature
from hvp_tf.curvature.finite_difference import FiniteDifference
from hvp_tf.curvature.gauss_newton import GaussNewton
from hvp_tf.curvature.hessian import Hessian
from hvp_tf.errors import UnsupportedOpError
from hvp_tf.graph.scopes import hoisted
from hvp_tf.graph.walk import ancestors
from hvp_tf.rules.paths import differentiable_path
from hvp_tf.rules.rule import is_inexact, one, zero
from hvp_tf.runtime.draws import can_pin
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.runner import Setting
from hvp_tf.runtime.team import Team


def op_at_fault(operator: Curvature, feeds: Feeds, session: Any, team: Team) -> tf.Operation | None:
    """Halves the suspects by examining one's result alone. A loop or a call counts as one op."""
    sources = [compat.variable_source(variable) for variable in operator.params]
    path = differentiable_path(sources, [term.loss for term in operator.terms])
    results = {op: [op.outputs[index] for index in outputs] for op, _, outputs in path}
    results = {op: list(filter(_can_probe, tensors)) for op, tensors in results.items()}
    suspects, culprit = [op for op, tensors in results.items() if tensors], None
    while suspects:
        op = suspects[len(suspects) // 2]
        is_faulty, earlier = (
            _is_faulty(operator, results[op], feeds, session, team),
            ancestors(op.inputs),
        )
        if is_faulty:
            culprit, suspects = op, list(filter(set(earlier).__contains__, suspects))
        else:
            cleared = {op, *earlier}
            suspects = [each for each in suspects if each not in cleared]
    return culprit


def _can_probe(tensor: tf.Tensor) -> bool:
    return is_inexact(tensor) and can_pin(tensor) and not compat.is_in_context(tensor.op)


def _is_faulty(
    operator: Curvature, tensors: list[tf.Tensor], feeds: Feeds, session: Any, team: Team
) -> bool:
    params, outputs = operator.params, operator.terms[0].outputs
    with hoisted(params.graph, "probe"):
        probe = tf.add_n([_score(tensor) for tensor in tensors])
    try:
        if isinstance(operator, FiniteDifference):
            alone: Curvature = FiniteDifference(probe, params)
        elif isinstance(operator, GaussNewton) and tensors[0].op in ancestors(outputs):
            alone = GaussNewton(probe, params, outputs=tensors)
        else:
            alone = Hessian(probe, params)
        return (
            alone.cached(Examination)
            .run(Setting(feeds, session, team), twice=False)
            .has_wrong_number
        )
    except UnsupportedOpError:
        return False


def _score(tensor: tf.Tensor) -> tf.Tensor:
    """A curved function of all the tensor's numbers, in which none has a zero slope by symmetry."""
    parts = [tf.real(tensor), tf.imag(tensor)] if tensor.dtype.is_complex else [tensor]
    y = tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float64) for part in parts], 0)
    y = tf.where_v2(tf.is_inf(y), zero(y), y)  # A mask may mean those.
    largest = tf.stop_gradient(tf.reduce_max(tf.abs(y)))
    targets = tf.cos(1 + 2 * tf.cast(tf.range(tf.size(y)), y.dtype))
    errors = y / tf.where_v2(largest > 1e-6, largest, one(y)) - targets
    # The second term mixes the numbers, as the next layer would.
    return tf.reduce_sum(tf.square(errors)) + tf.square(tf.reduce_sum(errors * targets)) / 8
