"""Adds clipping, weight decay and other common steps to any optimizer."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import InputError, InputTypeError
from hvp_tf.graph.layout import dense, plain_variables
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_number, check_setting
from hvp_tf.methods.particles import gfsf_gradient, svgd_gradient
from hvp_tf.methods.parts import assign_all, detach

_RULES = {"svgd": svgd_gradient, "gfsf": gfsf_gradient}
# Their steps depend on the variable's value, so they have no update for LARS to scale.
_PROXIMAL = (
    tf.train.AdagradDAOptimizer,
    tf.train.FtrlOptimizer,
    tf.train.ProximalAdagradOptimizer,
    tf.train.ProximalGradientDescentOptimizer,
)
_LARS_LEAST_NORM, _LARS_EPSILON = 0.01, 1e-9


class OptimizerWrapper(tf.train.Optimizer):
    """Adds a learning-rate schedule, clipping, weight decay and other options to an optimizer.

    A step reads the learning rate, clips the gradients, applies the particle rule, applies weight
    decay and the wrapped optimizer's update, and finally restores the fixed norms.

    `learning_rate` replaces the optimizer's own rate. It is a number, a tensor, or a function that
    is called at every step and once when the step is built. `weight_decay` is decoupled from the
    gradient, and may be a function of the variable. Each of `particle_groups` lists variables whose
    first axis indexes the same particles. The variables in `fixed_norm` keep the norm that they
    have at the first step.
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        *,
        learning_rate: Any = None,
        clip_norm: float | None = None,
        clip_global_norm: float | None = None,
        weight_decay: float | Callable[[tf.Variable], float] = 0.0,
        fixed_norm: Iterable[Any] = (),
        lars: bool = False,
        particle_groups: Iterable[Iterable[Any]] = (),
        particle_rule: str = "svgd",
        repulsive_weight: float = 1.0,
        summaries: bool = True,
        name: str = "OptimizerWrapper",
    ) -> None:
        super().__init__(use_locking=False, name=name)
        if not isinstance(optimizer, tf.train.Optimizer):
            raise InputTypeError(f"Expected a tf.train.Optimizer instance, got {optimizer!r}.")
        if compat.rate_attribute(optimizer) is None:
            raise InputError(
                f"{type(optimizer).__name__} has no learning rate to wrap. Wrap what it wraps."
            )
        if learning_rate is None:
            learning_rate = getattr(optimizer, str(compat.rate_attribute(optimizer)))
        if not (callable(learning_rate) or compat.is_tensor(learning_rate)):
            check_number(learning_rate, "learning_rate")
        if callable(learning_rate) and _needs_arguments(learning_rate):
            raise InputTypeError(
                "A learning_rate function takes no arguments. For a Keras schedule, pass "
                "schedule(global_step)."
            )
        for option, value in (("clip_norm", clip_norm), ("clip_global_norm", clip_global_norm)):
            if value is not None:
                check_number(value, option, positive=True)
        if clip_norm and clip_global_norm:
            raise InputError("Give clip_norm or clip_global_norm, not both.")
        if not callable(weight_decay):
            check_number(weight_decay, "weight_decay")
        if lars and isinstance(optimizer, _PROXIMAL):
            raise InputError(f"LARS cannot scale the steps of {type(optimizer).__name__}.")
        if particle_rule not in _RULES:
            raise InputError(f'particle_rule must be "svgd" or "gfsf", got {particle_rule!r}.')
        check_number(repulsive_weight, "repulsive_weight")
        self._inner, self._schedule, self._lars, self._summaries = (
            optimizer,
            learning_rate,
            lars,
            summaries,
        )
        self._clip_norm, self._clip_global_norm = clip_norm, clip_global_norm
        self._decay = weight_decay if callable(weight_decay) else lambda _: weight_decay
        self._fixed_norm = plain_variables(fixed_norm)
        self._groups = _checked_groups(particle_groups)
        self._rule, self._repulsive_weight = _RULES[particle_rule], repulsive_weight

    def compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return self._inner.compute_gradients(*arguments, **options)

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        if not pairs:
            raise InputError("No variable has a gradient. See that the loss uses them.")
        variables = [variable for _, variable in pairs]
        stepped = set(map(id, variables))
        for variable in (*self._fixed_norm, *(v for group in self._groups for v in group)):
            if id(variable) not in stepped:
                raise InputError(f"{variable.name!r} is named in an option, but has no gradient.")
        with building(variables[0].graph, name or self.get_name()):
            rate = self._rate()
            gradients = [_without_repeats(gradient) for gradient, _ in pairs]
            norm = tf.sqrt(tf.add_n([tf.cast(_norm(g), tf.float64) ** 2 for g in gradients]))
            if self._summaries:
                tf.summary.scalar("learning_rate", rate)
                tf.summary.scalar("global_norm", norm)
            gradients = self._repelled(self._clipped(gradients, norm), variables)
            first_norms = [self._first_norm(variable) for variable in self._fixed_norm]
            with tf.control_dependencies([*map(_values, gradients), *first_norms, rate]):
                step = self._step(gradients, variables, rate)
            with tf.control_dependencies([step]):
                ends = list(map(_rescaled, self._fixed_norm, first_norms))
            with tf.control_dependencies([step, *ends]):
                return tf.group(tf.no_op() if global_step is None else global_step.assign_add(1))

    def get_slot_names(self) -> list[str]:
        return sorted({*super().get_slot_names(), *self._inner.get_slot_names()})

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        if name in super().get_slot_names():
            return super().get_slot(var, name)
        return self._inner.get_slot(super().get_slot(var, "update") if self._lars else var, name)

    def variables(self) -> list[tf.Variable]:
        return [*super().variables(), *self._inner.variables()]

    def _rate(self) -> tf.Tensor:
        rate = self._schedule() if callable(self._schedule) else self._schedule
        check_setting(rate, "learning_rate", tf.get_default_graph())
        if compat.is_tensor(rate):
            return detach(tf.reshape(tf.cast(rate, tf.float64), []))
        if callable(self._schedule):
            return tf.reshape(tf.py_func(lambda: np.float64(self._schedule()), [], tf.float64), [])
        return tf.constant(float(rate), tf.float64)

    def _clipped(self, gradients: list[Any], norm: tf.Tensor) -> list[Any]:
        bound = self._clip_norm or self._clip_global_norm
        if not bound:
            return gradients
        norms = [tf.cast(_norm(g), tf.float64) if self._clip_norm else norm for g in gradients]
        return [_scaled(g, bound / tf.maximum(n, bound)) for g, n in zip(gradients, norms)]

    def _repelled(self, gradients: list[Any], variables: Sequence[tf.Variable]) -> list[Any]:
        found = dict(zip(map(id, variables), gradients))
        for group in self._groups:
            x, g = (
                tf.concat([tf.reshape(part, [group[0].shape[0], -1]) for part in parts], axis=1)
                for parts in (group, [dense(found[id(variable)]) for variable in group])
            )
            sizes = [variable.shape[1:].num_elements() for variable in group]
            pieces = tf.split(
                self._rule(x, g, repulsive_weight=self._repulsive_weight), sizes, axis=1
            )
            found.update((id(v), tf.reshape(piece, v.shape)) for v, piece in zip(group, pieces))
        return [found[id(variable)] for variable in variables]

    def _step(self, gradients: list[Any], variables: list[Any], rate: tf.Tensor) -> tf.Operation:
        inner = compat.with_rate(self._inner, rate)
        norms = [_norm(variable.read_value()) for variable in variables] if self._lars else []
        decays = []
        with tf.control_dependencies(norms):
            for variable in variables:
                decay = self._decay(variable)
                check_number(decay, f"The weight decay of {variable.name!r}")
                if decay:
                    decays.append(variable.assign_sub(_scaled(variable.read_value(), rate * decay)))
        with tf.control_dependencies([*norms, *decays]):
            if not self._lars:
                return tf.group(inner.apply_gradients(list(zip(gradients, variables))))
            # It steps from zero, since a small update would drown in the rounding of its variable.
            with tf.init_scope():
                updates = [compat.number_slot(self, v, "update", v.shape) for v in variables]
            stepped = inner.apply_gradients(list(zip(gradients, updates)))
        with tf.control_dependencies([stepped]):
            return tf.group(
                [_take_lars_step(*each, rate) for each in zip(variables, updates, norms)]
            )

    def _first_norm(self, variable: tf.Variable) -> tf.Tensor:
        with tf.init_scope():
            slot = compat.number_slot(self, variable, "first_norm", [])
        known = slot.read_value()
        return detach(slot.assign(tf.where_v2(known > 0, known, _norm(variable.read_value()))))


def _take_lars_step(variable: Any, slot: Any, norm: tf.Tensor, rate: tf.Tensor) -> tf.Operation:
    update = slot.read_value()
    trust = tf.cast(rate, norm.dtype) * norm / (_norm(update) + _LARS_EPSILON)
    moved = variable.read_value() + update * tf.where_v2(norm > _LARS_LEAST_NORM, trust, 1)
    return assign_all(
        [variable, slot], [(variable.constraint or tf.identity)(moved), tf.zeros_like(update)]
    )


def _rescaled(variable: tf.Variable, norm: tf.Tensor) -> tf.Tensor:
    value = variable.read_value()
    return variable.assign(value * tf.div_no_nan(norm, _norm(value)))


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in with no signature.
        pass
    return False


def _checked_groups(groups: Iterable[Iterable[Any]]) -> list[list[tf.Variable]]:
    checked = [plain_variables(group) for group in groups]
    members = [id(variable) for group in checked for variable in group]
    if len(set(members)) < len(members):
        raise InputError("A variable is in particle_groups twice. List it once.")
    for group in checked:
        counts = {v.op.name: (v.shape.as_list() or [None])[0] for v in group}
        if len(set(counts.values())) != 1 or None in counts.values():
            raise InputError(
                f"A group's variables need one number of particles, but have {counts}."
            )
    return checked


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _norm(gradient: Any) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(_values(gradient))))


def _scaled(gradient: Any, factor: tf.Tensor) -> Any:
    values = _values(gradient) * tf.cast(factor, gradient.dtype.base_dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def _without_repeats(gradient: Any) -> Any:
    """A row that was looked up twice must be summed before its norm is taken."""
    if not isinstance(gradient, tf.IndexedSlices):
        return detach(tf.convert_to_tensor(gradient))  # It may be the variable, which decay writes.
    rows, places = tf.unique(gradient.indices)
    values = tf.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)
