"""What can be known of a kind of op. The defaults say: TensorFlow's derivatives serve."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from hvp_tf import compat
from hvp_tf.compat import tf
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import BatchingRule

Tangents = Sequence[Optional[tf.Tensor]]


class Repair(NamedTuple):
    """`form(op, *inputs)` gives the op's results by other ops, whose derivatives are right."""

    # The lowest derivative that needs it. At 0, the op's own kernel is at fault.
    order: int
    form: Callable[..., Sequence[tf.Tensor]]
    when: Callable[[tf.Operation], Any] = lambda op: True


class Gap(NamedTuple):
    """A derivative that TensorFlow offers, and that is not a true one."""

    order: int
    reason: str
    when: Callable[[tf.Operation], Any] = lambda op: True


class Limit(NamedTuple):
    """The derivative is right only in runs where all of `is_sound` is true."""

    is_sound: tf.Tensor
    reason: str
    way_out: str
    # Whether only TensorFlow's kernel is at fault, so that XLA's result may stand.
    spares_xla: bool = False


class Kink(NamedTuple):
    """The op gives one of two pieces: the left where a < b, the right where a > b."""

    a: tf.Tensor
    b: Any
    # Whose derivative TensorFlow gives at a tie: -1 the left's, 1 the right's, 0 neither's.
    side: int
    # From the op's inputs to the left piece and the right.
    pieces: Callable[..., Sequence[Any]]
    # The comparison or sign that picks the piece, if the op does not do so itself.
    chooser: tf.Operation | None = None


class SeamKind(enum.Enum):
    # It takes the derivative of one side.
    SIDES = enum.auto()
    # It takes that of the first largest entry in a window.
    POOL = enum.auto()
    # It shares the derivative among entries that tie.
    SHARES = enum.auto()
    # It has another formula at one point.
    GAP = enum.auto()
    # It is a square root, or a norm.
    ROOT = enum.auto()


class Seam(NamedTuple):
    """The op is not smooth where `touches(op, *inputs)` is true."""

    kind: SeamKind
    touches: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    # The first that applies is used.
    repairs: Sequence[Repair] = ()
    # Like a form, but for a pattern that ends in the op. It returns None if there is no match.
    rewrite: Callable[..., Sequence[tf.Tensor] | None] | None = None
    gap: Gap | None = None
    # Takes the op, its inputs, whether its curvature is wanted, and the readers of each result.
    limit: Callable[..., Limit | None] | None = None
    # The results' tangents from the inputs', of which None is zero.
    forward: Callable[[tf.Operation, Tangents], Sequence[tf.Tensor]] | None = None

    # Each number in the result comes from the inputs' numbers in the same place.
    is_elementwise: bool = False
    # Where it has a derivative at all, that is zero, unless a repair applies.
    is_flat: bool = False
    # The inputs that carry no derivative, and give at most a decision.
    decides: Sequence[int] | range = ()
    # For differences of gradients: a form like a repair's, which picks one side by such an input.
    decided: Callable[..., Sequence[tf.Tensor]] | None = None
    kinks: Callable[[tf.Operation], Sequence[Kink]] = lambda op: ()
    # Takes the op, and the places of its inputs that move with the variables.
    seam: Callable[[tf.Operation, Sequence[int]], Seam | None] = lambda op, live: None
    # For an exponential: the size of the terms in its backward pass, from the seed and the result.
    # Their rounding does not shrink with the input, as that of other ops does.
    backward_terms: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None

    # What it does with a batch's rows. An op that `is_elementwise` needs none.
    batching: BatchingRule | None = None
    # The input that has a size for each axis of the result, or for a tile its multiple.
    sizes: int | None = None
    # Whether the ops of its derivatives keep the rows on the first axis, as those of elementwise
    # ops do. A loop that holds it can then be opened.
    in_loops: Callable[[tf.Operation], bool] = lambda op: False

    # `seeded(op, seed, *inputs)` draws as the op does, but always the same for one seed.
    seeded: Callable[..., tf.Tensor] | None = None
    # Whether a draw moves smoothly with the op's inputs.
    is_reparameterised: bool = False

    def repair(self, op: tf.Operation, order: int) -> Repair | None:
        return next((r for r in self.repairs if r.order <= order and r.when(op)), None)


def by_type(groups: Mapping[str, Rule]) -> list[tuple[str, Rule]]:
    """A key lists op types, with spaces between."""
    return [(kind, rule) for kinds, rule in groups.items() for kind in kinds.split()]


def linear(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    def fixed(tensor: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(tensor) if is_inexact(tensor) else tensor

    return clone(op, [fixed(x) if dx is None else dx for x, dx in zip(op.inputs, tangents)])


def bilinear(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    (x, y), (dx, dy) = op.inputs, tangents
    terms = [clone(op, [a, b])[0] for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
    return [tf.add_n(terms)]


def diagonal(op: tf.Operation, tangents: Tangents) -> list[tf.Tensor]:
    """A diagonal Jacobian is its own transpose. The backward pass also conjugates it."""
    gradient = compat.gradient_function(op)
    assert gradient is not None
    return [tf.conj(each) for each in tf.nest.flatten(gradient(op, tf.conj(tangents[0])))]


def seam_at(
    kind: SeamKind, touches: Callable[..., Any], inputs: Sequence[int] = (0,)
) -> Callable[[tf.Operation, Sequence[int]], Seam | None]:
    """A seam that counts if any of these `inputs` moves."""
    return lambda op, live: Seam(kind, touches) if set(inputs).intersection(live) else None


def is_zero(op: tf.Operation, x: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
    return tf.equal(x, zero(x))


def always(op: tf.Operation) -> bool:
    return True


def is_complex(op: tf.Operation) -> bool:
    return any(tensor.dtype.is_complex for tensor in op.inputs)


def is_real(op: tf.Operation) -> bool:
    return bool(op.inputs[0].dtype.is_floating)


def is_inexact(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def number(tensor: Any) -> Any:
    """The one number that fills `tensor` in every run, or None."""
    if not isinstance(tensor, tf.Tensor):
        return tensor
    if tensor.op.type in ("OnesLike", "ZerosLike"):
        return int(tensor.op.type == "OnesLike")
    if tensor.op.type == "Fill":
        return number(tensor.op.inputs[1])
    value = tf.get_static_value(tensor)
    if value is None or not np.size(value):
        return None
    first = np.ravel(value)[0]
    return first if np.all(value == first) else None


def zero(like: tf.Tensor) -> tf.Tensor:
    return tf.zeros([], like.dtype.base_dtype)


def one(like: tf.Tensor) -> tf.Tensor:
    return tf.ones([], like.dtype.base_dtype)


def epsilon(dtype: tf.DType) -> float:
    """The gap between 1 and the next number."""
    real = dtype.base_dtype.real_dtype
    return 2.0**-7 if real == tf.bfloat16 else float(np.finfo(real.as_numpy_dtype).eps)
