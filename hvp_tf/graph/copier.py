"""Copies one op, and says what a replay does with each op that it comes to."""

from __future__ import annotations

from typing import Any, Container, Sequence

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.walk import PathNode


def clone(
    op: tf.Operation, inputs: Sequence[tf.Tensor], *, keep_gradient: bool = False, **changes: Any
) -> list[tf.Tensor]:
    """The outputs of an op like `op` on other inputs. `changes` replace attributes."""
    name = op.name.rpartition("/")[2]
    twin = compat.create_like(op, inputs, name=name, keep_gradient=keep_gradient, changes=changes)
    return list(twin.outputs)


class Copier:
    """Subclasses override these choices. This class copies each op as it is."""

    def reuses(self, op: tf.Operation, follows_values: bool) -> bool:
        """Whether to share `op` with the original. Unless it `follows_values`, it sees shapes."""
        return False

    def must_copy(self, op: tf.Operation) -> bool:
        """Whether to copy `op` even if no new value reaches it."""
        return False

    def must_retrace(self, op: tf.Operation) -> bool:
        """Whether the loop, branch or call that holds `op` must be traced anew."""
        return False

    def keeps(self, assertion: tf.Operation) -> bool:
        return True

    def seeds(self, op: tf.Operation) -> bool:
        """Whether `copy` will ask its frame for a seed for `op`."""
        return False

    def root_seed(self) -> tf.Tensor:
        """The seed from which all the frames' seeds follow."""
        raise NotImplementedError

    def passes_derivatives(self, op: tf.Operation) -> bool:
        return True

    def held_inputs(self, op: tf.Operation) -> Container[int]:
        """The inputs of `op` that keep their original values."""
        return ()

    def known(self, tensor: tf.Tensor) -> Any:
        """The value of a branch's selector, to copy only the body that it picks; or None."""
        return None

    def uncopied(self, tensor: tf.Tensor) -> tf.Tensor:
        """What copies read for a tensor that they share with the original."""
        return tensor

    def passed_in(self, value: Any) -> Any:
        """What a loop, branch or call gets in place of `value`."""
        return value

    def copy(self, node: PathNode, inputs: Sequence[tf.Tensor], frame: Any) -> list[tf.Tensor]:
        """The results of the op's copy on `inputs`. `frame` is the `Frame` that it goes into."""
        return clone(node.op, inputs, keep_gradient=True)

    def finish(self, original: tf.Tensor, copy: Any) -> Any:
        """What later ops read in place of `original`."""
        return copy

    def stop(self, tensor: tf.Tensor) -> tf.Tensor:
        """Does what a user's `stop_gradient` would."""
        return tf.stop_gradient(tensor)
