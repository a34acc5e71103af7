"""Regroups the sums in and around opened loops, so that a step adds its terms in one op."""

from __future__ import annotations

from typing import Container

from hvp_tf.compat import tf
from hvp_tf.compile.tuning.kernels import add
from hvp_tf.compile.tuning.rewrite import Rewrite, Tensors
from hvp_tf.graph.walk import key, post_order


class Summing(Rewrite[None]):
    """The `looped` ops lead from one step to the next, and their terms have equally many rows.

    Biases are added outside the loop. Thin matmuls there become one, which writes its result once.
    """

    def __init__(self, results: Tensors, probes: Tensors, looped: Container[tf.Operation]) -> None:
        super().__init__(results, probes)
        self._looped, self._ends = looped, set(map(key, results))

    def visit(self, op: tf.Operation) -> None:
        if _adds(op, op in self._looped):
            self.forms[key(op.outputs[0])] = None
        else:
            self.copy(op)

    def compute(self, tensor: tf.Tensor, form: None) -> tf.Tensor:
        is_looped = tensor.op in self._looped

        def is_part(term: tf.Tensor) -> bool:
            return self._is_spent(term) and _adds(term.op, is_looped)

        sums = post_order([tensor.op], lambda op: [t.op for t in _terms(op) if is_part(t)])
        terms = [term for op in sums for term in _terms(op) if not is_part(term)]
        thin = [term for term in terms if self._is_thin(term)]
        others = [term for term in terms if not self._is_thin(term)]
        others.sort(key=lambda term: term.op in self._looped)
        values = [*([self._joined(thin)] if thin else []), *map(self.value, others)]
        biases = [self.value(op.inputs[1]) for op in sums if op.type == "BiasAdd"]
        if biases:
            values[0] = tf.nn.bias_add(values[0], add(biases))
        return add(values)

    def _is_spent(self, tensor: tf.Tensor) -> bool:
        """Whether nothing else needs the tensor that an op reads."""
        is_read_once = self.moves(tensor) and len(self.readers[key(tensor)]) == 1
        return is_read_once and key(tensor) not in self._ends

    def _is_thin(self, term: tf.Tensor) -> bool:
        op = term.op
        if op.type != "MatMul" or op in self._looped or not self._is_spent(term):
            return False
        if op.get_attr("transpose_a") or op.get_attr("transpose_b") or op.inputs[1].shape.rank != 2:
            return False
        depth, width = op.inputs[1].shape.as_list()
        return bool(depth and width and 2 * depth <= width)

    def _joined(self, products: Tensors) -> tf.Tensor:
        if len(products) == 1:
            return self.value(products[0])
        left, right = zip(*(map(self.value, each.op.inputs) for each in products))
        return tf.matmul(tf.concat(left, 1), tf.concat(right, 0))


def _adds(op: tf.Operation, has_even_rows: bool) -> bool:
    """Whether it sums matrices, and broadcasts nothing but a bias."""
    if op.type not in ("Add", "AddN", "AddV2", "BiasAdd") or op.outputs[0].shape.rank != 2:
        return False
    if op.type in ("AddN", "BiasAdd"):
        return True
    shapes = [t.shape.rank and t.shape.as_list() for t in (*op.inputs, *op.outputs)]
    return has_even_rows and shapes[0] == shapes[1] == shapes[2] and shapes[0][1] is not None


def _terms(op: tf.Operation) -> list[tf.Tensor]:
    return list(op.inputs)[: 1 if op.type == "BiasAdd" else None]
