"""A noisy copy of a network, for exploration in parameter space."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from hvp_tf.compat import tf
from hvp_tf.errors import InputError
from hvp_tf.graph.scopes import building
from hvp_tf.graph.settings import check_setting, setting_tensor
from hvp_tf.methods.blend import paired
from hvp_tf.methods.parts import assign_all


def perturb_variables(
    target: Iterable[Any],
    source: Iterable[Any],
    *,
    scale: Any,
    select: Callable[[tf.Variable], bool] | None = None,
    seed: int | None = None,
) -> tf.Operation:
    """An op for target ← source + scale·ε, with new standard normal noise ε in each run.

    `select(variable)` chooses which floating-point source variables get noise, by default all of
    them. The other variables are copied unchanged.
    """
    targets, sources = paired(target, source)
    check_setting(scale, "scale", targets[0].graph)
    chosen = [v.dtype.is_floating and (select is None or bool(select(v))) for v in sources]
    if not any(chosen):
        raise InputError("select picks no floating-point variable, so there would be no noise.")
    with building(targets[0].graph, "perturb_variables"):
        values = [variable.read_value() for variable in sources]
        # One draw for all, since ops with one seed would give each variable the same noise.
        sizes = [v.shape.num_elements() * is_noisy for v, is_noisy in zip(sources, chosen)]
        draws = tf.split(tf.random.normal([sum(sizes)], dtype=tf.float64, seed=seed), sizes)
        spread = setting_tensor(scale, tf.float64)
        for index, value in enumerate(values):
            if chosen[index]:
                noise = tf.reshape(spread * draws[index], sources[index].shape)
                values[index] = value + tf.cast(noise, value.dtype)
        return assign_all(targets, values)
