"""The Jacobian of a tensor."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hvp_tf.autodiff.derivatives import at_unit_scale
from hvp_tf.autodiff.point import Point
from hvp_tf.autodiff.survey import Demand, Need
from hvp_tf.autodiff.tangents import push_forward
from hvp_tf.compat import tf
from hvp_tf.curvature.bound import snapshot
from hvp_tf.errors import InputTypeError
from hvp_tf.graph.layout import as_array, as_tensor, check_graph
from hvp_tf.graph.scopes import Once, building, hoisted
from hvp_tf.runtime.feeds import Feeds
from hvp_tf.runtime.params import FlatParams, as_params
from hvp_tf.runtime.passes import Passes
from hvp_tf.runtime.pins import draws, fixed_part, variable_reads, with_whole_reads


class Jacobian:
    """J = ∂outputs/∂θ, for one tensor of any shape."""

    def __init__(self, outputs: tf.Tensor, params: Iterable[Any]) -> None:
        self._params = params = as_params(params)
        check_graph(outputs, "outputs", params.graph)
        if not outputs.dtype.is_floating:
            raise InputTypeError(f"outputs must be floating-point, but are {outputs.dtype.name}.")
        with params.graph.as_default():
            self._outputs = tf.convert_to_tensor(outputs)
        self._point = Once(self._build_point)
        self._fed = Once(lambda: _FedJacobian(self))

    @property
    def params(self) -> FlatParams:
        return self._params

    def build(self) -> Jacobian:
        """Adds the ops that `bind` needs."""
        self._fed()
        return self

    def matvec(self, v: Any) -> tf.Tensor:
        """J·v, in the shape of the outputs."""
        point, params = self._point(), self._params
        copy = point[self._outputs]

        def push(v: tf.Tensor) -> tf.Tensor:
            (moved,) = push_forward([copy], point.leaves_of(params), params.unflatten(v))
            return tf.zeros_like(copy) if moved is None else moved

        with building(params.graph, "matvec"):
            v = as_tensor(v, "v", (params.size,), params.dtype)
            return at_unit_scale(point, self._outputs, push)(v)

    def rmatvec(self, u: Any) -> tf.Tensor:
        """Jᵀ·u, a flat vector, for `u` in the shape of the outputs."""
        point, outputs = self._point(), self._outputs
        with building(self._params.graph, "rmatvec"):
            u = as_tensor(u, "u", outputs.shape, outputs.dtype.base_dtype)
            # A backward pass would broadcast a `u` that is too small.
            with tf.control_dependencies([tf.assert_equal(tf.shape(u), tf.shape(point[outputs]))]):
                u = tf.identity(u)
            return self._pull(u)

    def _pull(self, u: tf.Tensor) -> tf.Tensor:
        point, outputs = self._point(), self._outputs
        return at_unit_scale(point, outputs, lambda u: point.gradient(outputs, self._params, u))(u)

    def bind(self, feeds: Feeds = None, session: Any = None) -> LinearOperator:
        """As a SciPy operator, whose `.T` is the transpose, with the variables as they are now.

        It has a row for each output, row-major, and batch after batch.
        """
        return _BoundJacobian(self._fed(), feeds, session)

    def _build_point(self) -> Point:
        with hoisted(self._params.graph, "Jacobian"):
            return Point(self._params, demands=[Demand(Need.JACOBIAN, [self._outputs])])


class _FedJacobian:
    def __init__(self, jacobian: Jacobian) -> None:
        self.point, params, outputs = jacobian._point(), jacobian.params, jacobian._outputs
        with hoisted(params.graph, "Jacobian"):
            self.v = tf.placeholder(params.dtype, [params.size], name="v")
            self.u = tf.placeholder(outputs.dtype.base_dtype, outputs.shape, name="u")
            backward, shape = (
                jacobian._pull(self.u),
                tf.shape(self.point[outputs]),
            )
            self.forward, self.backward, self.shape = with_whole_reads(
                [jacobian.matvec(self.v), backward, shape]
            )
        both = [self.forward, self.backward]
        self.draws, self.reads = draws(self.point, both), variable_reads([*both, self.shape])
        self.fixed = fixed_part(both, [self.v, self.u])


class _BoundJacobian(LinearOperator):
    def __init__(self, ops: _FedJacobian, feeds: Feeds, session: Any) -> None:
        self._ops = ops
        self._passes = Passes(ops.point, feeds, session, ops.draws)
        self._passes.keep(ops.fixed)
        snapshot(self._passes, ops.reads)
        self._shapes = list(self._passes.each(ops.shape))
        self._ends = np.cumsum([int(np.prod(shape)) for shape in self._shapes])
        dtype, size = ops.v.dtype.as_numpy_dtype, ops.point.layout.size
        super().__init__(np.dtype(dtype), (int(self._ends[-1]), size))

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        ops = self._ops
        feed = {ops.v: as_array(np.ravel(x), "The vector", self.shape[1:], ops.v.dtype)}
        return np.concatenate([np.ravel(y) for y in self._passes.each(ops.forward, lambda _: feed)])

    def _rmatvec(self, x: np.ndarray) -> np.ndarray:
        ops = self._ops
        pieces = np.split(
            as_array(np.ravel(x), "The vector", self.shape[:1], ops.u.dtype), self._ends
        )
        parts = self._passes.each(
            ops.backward, lambda i: {ops.u: pieces[i].reshape(self._shapes[i])}
        )
        return np.asarray(sum(part.astype(np.float64) for part in parts), self.dtype)
