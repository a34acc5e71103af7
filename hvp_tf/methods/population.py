"""A model at many parameter vectors, in one run."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from hvp_tf.compat import tf
from hvp_tf.graph.layout import as_tensor, check_graph
from hvp_tf.graph.loops import each_row
from hvp_tf.graph.scopes import building
from hvp_tf.runtime.params import FlatParams, as_params


def evaluate_population(tensors: Any, params: Iterable[Any], population: Any) -> Any:
    """Evaluates `tensors` with each row of `population` as the parameters, in one run.

    The results are stacked on a new first axis.
    """
    params = as_params(params, tensors)
    with building(params.graph, "evaluate_population"):
        rows = as_tensor(population, "population", (None, params.size), params.dtype)
        return evaluate_each(tensors, params, rows, lambda row: row)


def evaluate_each(
    tensors: Any, params: FlatParams, items: tf.Tensor, vector: Callable[[tf.Tensor], tf.Tensor]
) -> Any:
    """At `vector(item)` for each of `items`. All see one batch, and the same dropout masks."""
    for tensor in tf.nest.flatten(tensors):
        check_graph(tensor, "Each thing to evaluate", params.graph)
    dtypes = tf.nest.map_structure(lambda tensor: tensor.dtype.base_dtype, tensors)
    return each_row(lambda item: params.substitute(vector(item), tensors), items, dtypes, at_once=2)
