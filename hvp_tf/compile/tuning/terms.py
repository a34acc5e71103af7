"""Sums of moving tensors with fixed coefficients, and the fewest passes that compute them."""

from __future__ import annotations

import collections
import functools
from typing import Any, Iterable, NamedTuple, Sequence, Tuple

from hvp_tf.compat import tf
from hvp_tf.compile.tuning.arrays import Arrays
from hvp_tf.graph.walk import Key, key
from hvp_tf.rules.sizes import Shape, product

Factors = Tuple[Key, ...]


class Term(NamedTuple):
    """number·Π factors·base. Only the base moves, and all broadcast against one another.

    The factors stay in the order in which they were applied, as another may leave the range.
    """

    base: Key
    number: float = 1.0
    factors: Factors = ()


Terms = Tuple[Term, ...]


def tensor_of(name: Key) -> tf.Tensor:
    return name[0].outputs[name[1]]


class Algebra:
    """Ops on fixed tensors alone run once, so they count as free."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._sizes = arrays, arrays.sizes
        self._orders: dict[Factors, Factors] = {}

    def merged(self, terms: Iterable[Term]) -> Terms:
        """With one term for each base."""
        found: dict[Key, Term] = {}
        for term in terms:
            found[term.base] = self._both(found[term.base], term) if term.base in found else term
        return tuple(found.values())

    def absorbs(self, term: Term, factors: Sequence[Key]) -> bool:
        """Whether more factors cost the term no new pass, and no larger coefficient."""
        hosts = [*term.factors, *([term.base] if self._is_small(term, factors) else [])]
        return all(any(self._fits(factor, host) for host in hosts) for factor in factors)

    def shortened(self, term: Term, most: int) -> Term:
        """With its factors multiplied out, if it has more than the `most`."""
        is_long = len(term.factors) > most
        return (
            term._replace(factors=(key(self._coefficient(1.0, term.factors)),)) if is_long else term
        )

    def settled(self, terms: Terms) -> Terms:
        """As one term. The scalars that all share stay outside, where they may yet be absorbed."""
        first = terms[0]
        scalars = [f for f in first.factors if not self._shape(f)]
        scalars = _common([tuple(scalars), *(term.factors for term in terms)])
        scale = (first.number or 1.0) if len({abs(term.number) for term in terms}) == 1 else 1.0
        inner = [Term(t.base, t.number / scale, _without(t.factors, scalars)) for t in terms]
        return (Term(key(self.total(inner)), scale, tuple(scalars)),)

    def total(self, terms: Sequence[Term]) -> tf.Tensor:
        """Their sum, which is only as large as they make it."""
        groups: dict[Factors, list[tuple[float, tf.Tensor]]] = collections.defaultdict(list)
        others = [term.base for term in terms]
        large = [term for term in terms if not self._is_small(term, others)]
        parts, terms = self._outer_sums(terms)
        for term in terms:
            x, number, factors = tensor_of(term.base), term.number, self._usual(term.factors)
            if term not in large and factors not in [self._usual(t.factors) or None for t in large]:
                near = [each for each in factors if self._fits(each, term.base)]
                x, number, factors = self._times(x, number, near), 1.0, _without(factors, near)
            groups[self._usual(factors)].append((number, x))
        for factors, members in groups.items():
            if factors:
                scale = members[0][0] or 1.0
                inner = self._signed_sum([(number / scale, x) for number, x in members])
                parts.append((1.0, self._times(inner, scale, factors)))
            else:
                parts += members
        return self._signed_sum(parts)

    def summed(self, terms: Terms, shape: Shape, axes: Sequence[int]) -> Terms | None:
        """The terms, broadcast to `shape` and summed along `axes`, which are left with size 1.

        None if a run must tell how often one of them is repeated.
        """
        for term in terms:
            shapes = list(map(self._shape, (term.base, *term.factors)))
            for axis in axes:
                found = {_size(each, axis) for each in shapes} - {1}
                if found != {shape[axis]} and (found or not isinstance(shape[axis], int)):
                    return None
        return self.merged(self._summed(term, shape, axes) for term in terms)

    def _outer_sums(self, terms: Sequence[Term]) -> tuple[list[tuple[float, Any]], list[Term]]:
        """The sums of those that are each a column times a row, and the other terms."""
        kinds = collections.defaultdict(list)
        for term in terms:
            far = [each for each in term.factors if not self._fits(each, term.base)]
            pair = far and self._arrays.outer_pair(tensor_of(term.base), tensor_of(far[0]))
            if pair and all(self._fits(each, far[0]) for each in far):
                kinds[self._sizes[pair[0]], self._sizes[pair[1]][-1]].append((term, far))
        sums, others = [], list(terms)
        for members in (members for members in kinds.values() if members[1:]):
            pairs = []
            for term, far in members:
                x = self._times(tensor_of(term.base), term.number, _without(term.factors, far))
                pairs.append(self._arrays.outer_pair(x, self._coefficient(1.0, far)))
                others.remove(term)
            sums.append((1.0, self._arrays.outer_sum(pairs)))
        return sums, others

    def _summed(self, term: Term, shape: Shape, axes: Sequence[int]) -> Term:
        inner = [f for f in term.factors if self._varying(f, axes)]
        outer, own = _without(term.factors, inner), self._varying(term.base, axes)
        only_fixed = sorted({axis for f in inner for axis in self._varying(f, axes)} - set(own))
        repeats: Any = product([shape[axis] for axis in axes if axis not in (*own, *only_fixed)])
        if only_fixed:
            inner = [key(self._arrays.sum(self._coefficient(1.0, inner), only_fixed))]
        if not own:
            return Term(term.base, term.number * repeats, (*inner, *outer))
        x = tensor_of(term.base)
        # A factor that varies only along the axes makes the sum a product with a vector.
        rest = [axis for axis in range(-len(shape), 0) if axis not in own]
        weights = [f for f in inner if not self._varying(f, rest)]
        if weights and self._varying(term.base, rest):
            x, inner = self._times(x, 1.0, _without(inner, weights)), weights
        if inner:
            found = self._arrays.contracted(x, self._coefficient(1.0, inner), own)
        else:
            found = self._arrays.sum(x, own)
        return Term(key(found), term.number * repeats, outer)

    def _both(self, a: Term, b: Term) -> Term:
        if self._usual(a.factors) == self._usual(b.factors):
            return a._replace(number=a.number + b.number)
        shared = _common([a.factors, b.factors])
        dtype = tensor_of(a.base).dtype
        parts = [self._coefficient(t.number, _without(t.factors, shared), dtype) for t in (a, b)]
        return Term(a.base, 1.0, (*shared, key(self._arrays.binary(tf.add, *parts))))

    def _coefficient(self, number: float, factors: Sequence[Key], dtype: Any = None) -> tf.Tensor:
        parts = list(map(tensor_of, self._usual(factors)))
        if number != 1 or not parts:
            parts.insert(0, self._arrays.constant(number, dtype or parts[0].dtype))
        return functools.reduce(self._arrays.times, parts)

    def _times(self, x: tf.Tensor, number: float, factors: Sequence[Key]) -> tf.Tensor:
        if number == 1 and not factors:
            return x
        return self._arrays.times(x, self._coefficient(number, factors, x.dtype))

    def _signed_sum(self, parts: Sequence[tuple[float, tf.Tensor]]) -> tf.Tensor:
        by_number = collections.defaultdict(list)
        for number, x in parts:
            by_number[number].append(x)
        minus = by_number.pop(-1.0) if -1.0 in by_number and len(by_number) > 1 else []
        plus = by_number.pop(1.0, [])
        plus += [self._times(self._arrays.add(xs), n, ()) for n, xs in by_number.items()]
        total = self._arrays.add(plus)
        return self._arrays.binary(tf.subtract, total, self._arrays.add(minus)) if minus else total

    def _usual(self, factors: Sequence[Key]) -> Factors:
        """In the order in which these first came, so that their product is kept only once."""
        name = tuple(sorted(factors, key=lambda each: (id(each[0]), each[1])))
        return self._orders.setdefault(name, tuple(factors))

    def _is_small(self, term: Term, others: Sequence[Key]) -> bool:
        return not all(self._fits(each, term.base) for each in (*term.factors, *others))

    def _fits(self, name: Key, host: Key) -> bool:
        return self._arrays.fits(self._shape(name), self._shape(host))

    def _varying(self, name: Key, axes: Sequence[int]) -> list[int]:
        return [axis for axis in axes if _size(self._shape(name), axis) != 1]

    def _shape(self, name: Key) -> Shape:
        return tuple(self._sizes[tensor_of(name)])


def scaled(terms: Terms, number: float, factors: Sequence[Key] = ()) -> Terms:
    return tuple(Term(t.base, t.number * number, (*t.factors, *factors)) for t in terms)


def _size(shape: Shape, axis: int) -> Any:
    return shape[axis] if -axis <= len(shape) else 1


def _common(lists: Sequence[Factors]) -> list[Key]:
    return list(functools.reduce(lambda a, b: a & b, map(collections.Counter, lists)).elements())


def _without(factors: Sequence[Key], others: Sequence[Key]) -> Factors:
    return tuple((collections.Counter(factors) - collections.Counter(others)).elements())
