"""`tf.contrib.opt.ScipyOptimizerInterface`, which TensorFlow 2 lacks."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import scipy.optimize
import threadpoolctl

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.errors import HvpError, InputError
from hvp_tf.graph.layout import check_scalar, collected_variables
from hvp_tf.graph.scopes import Lazy, hoisted
from hvp_tf.methods.objective import BoundObjective, Objective, evaluate, with_gradient
from hvp_tf.runtime import sessions
from hvp_tf.runtime.params import assignment
from legacy_compat._cg import logger

__all__ = ["ScipyOptimizerInterface"]

_Function = Callable[[np.ndarray], Any]

_TAKE_PRODUCTS = ("newton-cg", "trust-constr", "trust-krylov", "trust-ncg")
_DENSE = ("bfgs", "dogleg", "slsqp", "trust-constr", "trust-exact")
_UNUSED_HOOKS = ("_make_eval_func", "_make_eval_funcs", "_pack")
_OURS = {
    "bounds": "var_to_bounds",
    "callback": "minimize's step_callback",
    "constraints": "equalities and inequalities",
    "jac": "nothing: the gradient is exact",
}


class ScipyOptimizerInterface:
    """Minimises `loss` with `scipy.optimize.minimize`, which gets the `optimizer_kwargs`.

    Each of `equalities` is held at 0, and each of `inequalities` at 0 or above. `var_to_bounds`
    maps a variable to its least and greatest values. The default `method` is L-BFGS-B. A subclass
    may bring its own solver, as `_minimize`.
    """

    _DEFAULT_METHOD = "L-BFGS-B"

    def __init__(
        self,
        loss: tf.Tensor,
        var_list: Iterable[Any] | None = None,
        equalities: Sequence[tf.Tensor] | None = None,
        inequalities: Sequence[tf.Tensor] | None = None,
        var_to_bounds: Mapping[Any, Any] | None = None,
        **optimizer_kwargs: Any,
    ) -> None:
        for name in filter(functools.partial(hasattr, self), _UNUSED_HOOKS):
            raise InputError(
                f"{name} would never be called. Override _minimize, and wrap its functions."
            )
        if var_list is None:
            graph = getattr(loss, "graph", tf.get_default_graph())
            var_list = collected_variables(graph, tf.GraphKeys.TRAINABLE_VARIABLES)
        self._objective = objective = Objective(loss, var_list)
        self._params = params = objective.params
        self.optimizer_kwargs = optimizer_kwargs
        self._packed_bounds = None if var_to_bounds is None else self._flat_bounds(var_to_bounds)
        self._evaluations: dict[tuple[int, ...], tuple[Lazy[Any], Sequence[Any]]] = {}
        self._constraints: dict[str, list[Any]] = {"eq": [], "ineq": []}
        with hoisted(params.graph, "ScipyOptimizerInterface"):
            for kind, tensors in (("eq", equalities), ("ineq", inequalities)):
                for tensor in tensors or ():
                    check_scalar(tensor, "Each constraint", params.graph)
                    self._constraints[kind].append(with_gradient(objective, tensor))
            self._result = tf.placeholder(params.dtype, [params.size], name="result")
            self._write = assignment(params, self._result)

    def minimize(
        self,
        session: Any = None,
        feed_dict: Mapping[Any, Any] | None = None,
        fetches: Sequence[Any] | None = None,
        step_callback: Callable[..., Any] | None = None,
        loss_callback: Callable[..., Any] | None = None,
        **run_kwargs: Any,
    ) -> None:
        """Writes the variables once, at the end, in a run that gets the `run_kwargs`.

        `loss_callback(*values)` gets the values of `fetches` wherever the loss is evaluated, and
        `step_callback(x)` the flat vector after each iteration.
        """
        session = sessions.resolve(session, self._params.graph)
        fetches = list(fetches or ())
        program, bound = self._evaluation(fetches), self._objective.bind(feed_dict, session)

        def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient, *values = evaluate(bound, program, x)
            if loss_callback:
                loss_callback(*tf.nest.pack_sequence_as(fetches, values))
            return float(loss), gradient.astype(np.float64)

        def functions(kind: str, index: int) -> list[_Function]:
            return [functools.partial(_part, bound, p, index) for p in self._constraints[kind]]

        options = dict(self.optimizer_kwargs)
        method = str(options.get("method", self._DEFAULT_METHOD)).lower()
        if method in _TAKE_PRODUCTS and "hess" not in options:
            options.setdefault("hessp", bound.hessp)
        # Idle BLAS threads spin against TensorFlow's. Only the methods with matrices need them.
        threads = None if method in _DENSE else 1
        with threadpoolctl.threadpool_limits(threads, user_api="blas"):
            found = self._minimize(
                initial_val=self._params.get(session).astype(np.float64),
                loss_grad_func=loss_and_gradient,
                equality_funcs=functions("eq", 0),
                equality_grad_funcs=functions("eq", 1),
                inequality_funcs=functions("ineq", 0),
                inequality_grad_funcs=functions("ineq", 1),
                packed_bounds=self._packed_bounds,
                step_callback=step_callback or (lambda *_: None),
                optimizer_kwargs=options,
            )
        if not np.isfinite(found).all():
            raise HvpError(
                "The solver ended at a point that is not finite, so the variables are as they "
                "were. hvp_tf.check on the loss's Hessian tells where NaN comes from."
            )
        session.run(self._write, {self._result: found}, **run_kwargs)

    def _minimize(
        self,
        initial_val: np.ndarray,
        loss_grad_func: _Function,
        equality_funcs: Sequence[_Function],
        equality_grad_funcs: Sequence[_Function],
        inequality_funcs: Sequence[_Function],
        inequality_grad_funcs: Sequence[_Function],
        packed_bounds: Any,
        step_callback: Callable[..., Any],
        optimizer_kwargs: Mapping[str, Any],
    ) -> np.ndarray:
        """The flat vector at the minimum."""
        for name in _OURS.keys() & optimizer_kwargs.keys():
            raise InputError(f"{name} is set for you. In its place, give {_OURS[name]}.")
        pairs = {
            "eq": zip(equality_funcs, equality_grad_funcs),
            "ineq": zip(inequality_funcs, inequality_grad_funcs),
        }
        result = scipy.optimize.minimize(
            loss_grad_func,
            initial_val,
            jac=True,
            bounds=packed_bounds,
            constraints=[{"type": k, "fun": f, "jac": g} for k in pairs for f, g in pairs[k]],
            callback=step_callback,
            **{"method": self._DEFAULT_METHOD, **optimizer_kwargs},
        )
        logger.info("SciPy ended at a loss of %g: %s", result.fun, result.message)
        return result.x

    def _evaluation(self, fetches: Sequence[Any]) -> Any:
        """The loss, its gradient and the fetches, built once for each list of those."""
        graph, flat = self._params.graph, tf.nest.flatten(fetches)

        def build() -> Any:
            return with_gradient(self._objective, None, [_as_tensor(each, graph) for each in flat])

        # The list keeps its members alive, and so their ids their own.
        entry = Lazy(graph, "ScipyOptimizerInterface", build, late=True), flat
        return self._evaluations.setdefault(tuple(map(id, flat)), entry)[0]()

    def _flat_bounds(self, var_to_bounds: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        given = {id(v): pair for name, pair in var_to_bounds.items() for v in _variables(name)}
        bounds: list[tuple[Any, Any]] = []
        for variable in self._params:
            shape, pair = variable.shape.as_list(), given.get(id(variable), (-np.inf, np.inf))
            try:
                bounds += zip(*(np.broadcast_to(end, shape).flat for end in pair))
            except ValueError:
                raise InputError(
                    f"The bounds of {variable.name!r} must fit its shape, {shape}."
                ) from None
        return bounds


def _as_tensor(fetch: Any, graph: tf.Graph) -> tf.Tensor:
    fetch = graph.as_graph_element(fetch) if isinstance(fetch, str) else fetch
    if isinstance(fetch, tf.Operation):
        raise InputError(
            f"Cannot fetch the op {fetch.name!r}: nothing is written during the search. Fetch "
            "tensors, and run the op in a callback."
        )
    return tf.convert_to_tensor(fetch)


def _part(bound: BoundObjective, program: Any, index: int, x: np.ndarray) -> np.ndarray:
    """A constraint's value or gradient, as the one row of an array."""
    return np.asarray([evaluate(bound, program, x)[index]], np.float64).reshape(
        [1, -1][: 1 + index]
    )


def _variables(name: Any) -> list[Any]:
    """Those that a key of `var_to_bounds` stands for."""
    parts = compat.variable_parts(name.deref() if hasattr(name, "deref") else name)
    if not all(isinstance(part, compat.Variable) for part in parts):
        raise InputError(f"A key of var_to_bounds must be a variable or its ref(), got {name!r}.")
    return parts
