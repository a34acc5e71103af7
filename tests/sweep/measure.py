"""Compares the derivatives through one op with differences of its values."""

import contextlib
import re
import zlib

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels, ops

import hvp_tf
from hvp_tf import compat
from hvp_tf.errors import cause
from hvp_tf.graph.scopes import Once
from hvp_tf.rules.rule import Rule
from hvp_tf.rules.table import RULES
from tests import truth
from tests.sweep.differences import Differences
from tests.sweep.points import points
from tests.sweep.recipes import ORDER_STATISTICS, ROWS
from tests.sweep.variants import Style, built, prepared, variants

_STYLES = [Style(tf.float64, True), Style(tf.float32, False), Style(tf.complex128, True)]
# oneDNN has no kernel in the other dtypes.
_ONEDNN_STYLES = [Style(tf.float32, True), Style(tf.float32, False)]
_DERIVATIVES = ("gradient", "Hessian", "Gauss-Newton")


def differentiable_ops():
    """The ops that have a registered gradient and a CPU kernel, and those that we repair."""
    registry = ops._gradient_registry
    names = {name for name in registry.list() if registry.lookup(name) is not None}
    names.update(filter(is_repaired, RULES))
    return sorted(name for name in names if hasattr(tf.raw_ops, name) and compat.cpu_kernels(name))


def has_onednn_kernel(name):
    return any(
        kernels.get_registered_kernels_for_op(prefix + name).kernel
        for prefix in ("_Mkl", "_MklNative")
    )


def _has_own_route(name):
    """For any other op, a Gauss-Newton product is a part of the Hessian's."""
    rule = RULES.get(name, Rule())
    return bool(rule.forward) or bool(rule.batching)


def is_repaired(name):
    return name in RULES and bool(RULES[name].repairs or RULES[name].rewrite)


def measure(name):
    """The op's outcome, as docs/ops.md words it. Fails an assertion if a result is wrong."""
    seen, faults = set(), []
    styles = _ONEDNN_STYLES if compat.uses_onednn() else _STYLES[: 2 + _takes_complex(name)]
    for style, picks in variants(name, styles):
        with contextlib.ExitStack() as stack:
            judge = stack.enter_context(built(name, style._replace(dtype=_wide(style)), picks))
            variant = judge
            if style.dtype == tf.float32:
                variant = stack.enter_context(built(name, style, picks))
            trial = _Trial(name, variant, judge)
            if trial.places:
                trial.run()
            seen |= trial.seen
            faults += [f"{style} {variant.x.chosen} {fault}" for fault in trial.faults]
    assert not faults, "\n".join(faults)
    if seen <= {"answered"}:
        return "not covered" if not seen else "repaired" if is_repaired(name) else "right"
    if "answered" in seen:
        return "partly refused"
    return "gradient only" if "gradient only" in seen else "refused"


def _wide(style):
    return tf.float64 if style.dtype == tf.float32 else style.dtype


def _takes_complex(name):
    wanted = tf.complex128.as_datatype_enum
    return any(wanted in kernel.get("T", ()) for kernel in compat.cpu_kernels(name))


class _Trial:
    """One variant at every point. The `judge` is its float64 twin, if the op has such a kernel."""

    def __init__(self, name, variant, judge):
        self._name, self._variant, self._judge = name, variant, judge
        self.seen, self.faults, self.places = set(), [], []
        if variant.outputs is None:
            return
        everywhere = list(points(variant.shapes, zlib.crc32(name.encode())))
        places = [(*each, ROWS) for each in everywhere]
        places += [(*everywhere[0], rows) for rows in (1, 0) if variant.x.has_rows]
        self.places = [place for place in places if _is_finite(variant.values(*place[2:]))]
        is_usable = judge.outputs is not None and self.places
        if not (is_usable and any(_is_finite(judge.values(*p[2:])) for p in self.places[:5])):
            self._judge = variant

    def run(self):
        variables = self._variant.x.variables
        if self._try(variables) < 2 and len(variables) > 1:
            for variable in variables:
                self._try([variable])

    def _try(self, variables):
        """How many of the derivatives are given. Whatever is not refused must be right."""
        variant = self._variant
        y, x = variant.outputs, variant.x
        # These ops' own derivatives are quick to build.
        weights, offsets = (tf.placeholder(tf.float64, [n, None]) for n in (None, 1))
        loss = tf.nn.l2_loss(tf.add_n([tf.matmul(y, weights), offsets]))
        moving = np.concatenate(
            [np.full(w.shape.num_elements(), any(w is v for v in variables)) for w in x.variables]
        )
        u, v = truth.normal(2, len(moving), seed=2) * moving
        # Partly along v, so that a product which is wrongly zero cannot hide.
        u, v = (u + v) / np.abs(u + v).max(), v / np.abs(v).max()
        tensors = []
        with contextlib.suppress(hvp_tf.UnsupportedOpError):
            tensors.append(hvp_tf.flat_gradient(loss, variables))
            tensors.append(hvp_tf.hvp(loss, variables, v[moving]))
            if _has_own_route(self._name):
                tensors.append(hvp_tf.GaussNewton(loss, variables, outputs=y).matvec(v[moving]))
        outcome = ["refused", "gradient only", "answered", "answered"][len(tensors)]
        if not tensors:
            self.seen.add(outcome)
            return 0
        run = Once(lambda: prepared(tensors, [*x.parts, x.rows, weights, offsets]))
        for family, scale, point, rows in self.places:
            differences = self._differences(point, rows, u, v, scale)

            def claims(linear, square, point=point, rows=rows):
                """Along u, for the loss Σ linear·y + square·y²/2. Only `square` can switch y on."""
                root = np.sqrt(square)
                head = np.diag(root), [np.divide(linear, root, where=root > 0, out=0 * root)]
                return [u[moving] @ vector for vector in run()(*variant.split(point), rows, *head)]

            try:
                found = [] if differences is None else self._compare(differences, claims, scale)
                self.faults += [f"at {family}, {rows} rows: {fault}" for fault in found]
                if differences is not None and differences.is_smooth.any():
                    self.seen.add(outcome)
            except tf.OpError as error:
                if "hvp_tf: Cannot differentiate" in error.message:
                    self.seen.add("refused")
                elif re.search("only support(s|ed for)? ND?HWC", error.message):
                    break  # TensorFlow has no such backward kernel for a CPU, and says so.
                elif differences.is_smooth.all():
                    self.faults.append(f"at {family}, {rows} rows: {cause(error)}")
        return len(tensors)

    def _differences(self, point, rows, u, v, scale):
        judge = self._judge
        rounds = judge.rounds or judge.x.real == tf.float32
        value, own = judge.values(point, rows), self._variant.values(point, rows)
        if not _is_finite(value) or (rounds and scale < 1):
            return None
        # Where float32 cannot even give the value, its derivatives mean nothing.
        if own.shape != value.shape or np.any(abs(own - value) > 1e-4 * abs(value).max(initial=0)):
            return None

        def function(at):
            found = judge.values(at, rows)
            return value * np.nan if found is None or found.shape != value.shape else found

        step, rounding = (8e-3, 6e-8) if rounds else (5e-4 * scale, 2e-16)
        with np.errstate(all="ignore"):
            return Differences(function, point, u, v, step, rounding)

    def _compare(self, d, claims, scale):
        smooth = d.is_smooth
        linear = truth.normal(len(smooth), seed=1) * smooth
        square = smooth / max(np.abs(d.value).max(initial=0), 1)
        seed = linear + square * d.value
        slope_doubt, bend_doubt = (np.where(smooth, e, 0) for e in (d.slope_doubt, d.bend_doubt))
        outer = square @ (d.along_u * d.along_v)
        outer_doubt = square @ (slope_doubt * (abs(d.along_u) + abs(d.along_v) + slope_doubt))
        expected = [seed @ d.along_u, outer + seed @ d.bend, outer]
        doubts = [abs(seed) @ slope_doubt, outer_doubt + abs(seed) @ bend_doubt, outer_doubt]
        # Terms of about these sizes cancel within the op's derivatives.
        sizes = [abs(seed) @ abs(d.along_u), square @ abs(d.along_u * d.along_v)]
        sizes.insert(1, sizes[1] + abs(seed) @ abs(d.bend))
        share = 1e-3 if self._variant.x.real == tf.float32 or self._variant.rounds else 1e-7
        for name, *figures in zip(_DERIVATIVES, claims(linear, square), expected, doubts, sizes):
            found, value, doubt, size = figures
            # Another result, with no derivative, may spoil them all. That is not silent.
            is_excused = not (np.isfinite(found) or smooth.all())
            if not (is_excused or abs(found - value) <= doubt + share * (size + 1e-2)):
                yield f"{name} {found:.6g}, not {value:.6g}"
        # At a kink, the slope lies between those of its sides.
        has_sides = scale == 1 and self._name not in ORDER_STATISTICS
        for index in np.flatnonzero(d.is_kinked & has_sides)[:3]:
            alone = np.eye(len(smooth))[index]
            seed = 1 + abs(d.value[index])
            found = claims(alone * (seed - d.value), alone)[0] / seed
            low, high = np.sort(d.sides_along_u[:, index])
            doubt = d.slope_doubt[index] + share * (abs(low) + abs(high) + 1e-2)
            if np.isfinite(found) and not low - doubt <= found <= high + doubt:
                yield f"slope {found:.6g} at a kink, not between {low:.6g} and {high:.6g}"


def _is_finite(values):
    return values is not None and bool(np.isfinite(values).all())
