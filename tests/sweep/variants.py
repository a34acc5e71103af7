"""Builds an op from its recipe, in each of its variants."""

import contextlib
import inspect
import itertools
import random
import typing

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import op_def_registry

from hvp_tf import compat
from tests import truth
from tests.sweep.recipes import RECIPES, ROWS
from tests.truth import control_flow_version

_ONE_THREAD = tf.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)


class Style(typing.NamedTuple):
    dtype: tf.DType
    # Otherwise the rows are counted at run time, or else all the sizes.
    knows_shapes: bool


class Inputs:
    """The `x` of a recipe. Each input is a fed part of the point, plus a variable of zeros."""

    def __init__(self, style, picks):
        self.dtype, self.real, self._knows_shapes = style.dtype, style.dtype.real_dtype, style[1]
        self.rows = tf.placeholder(tf.int32, [])
        self.parts, self.variables, self.has_rows = [], [], False
        self.picks, self.menus, self.chosen = picks, [], []

    def choose(self, *options):
        """One of the options: each variant takes another."""
        index = len(self.menus)
        self.menus.append(len(options))
        self.chosen.append(options[self.picks[index] if index < len(self.picks) else 0])
        return self.chosen[-1]

    def variable(self, *shape):
        self.parts.append(tf.placeholder(self.real, shape))
        self.variables.append(truth.variable(np.zeros(shape), self.real.name, use_resource=True))
        return self.variables[-1]

    def __call__(self, *shape):
        if self.dtype.is_complex:
            return tf.complex(self.real_part(*shape), self.real_part(*shape))
        return self.real_part(*shape)

    def real_part(self, *shape):
        """A leading None stands for the batch's rows."""
        sizes = [ROWS if size is None else size for size in shape]
        variable = self.variable(*sizes)
        value = tf.add_n([self.parts[-1], variable])
        if None in shape:
            return self.take(value)
        if self._knows_shapes or self.has_rows or not shape:
            return value
        return tf.reshape(value, tf.constant(sizes) + 0 * self.rows)

    def take(self, rows):
        """As many of these as the batch has."""
        self.has_rows = not self._knows_shapes
        return tf.convert_to_tensor(rows)[: self.rows] if self.has_rows else rows

    def v1_control_flow(self):
        return control_flow_version(False)


class _Op:
    """The `op` of a recipe. It varies each switch and each named mode that the recipe leaves."""

    def __init__(self, name, x):
        self.name, self._x = name, x
        self.parameters = inspect.signature(getattr(tf.raw_ops, name)).parameters

    def __call__(self, *values, **options):
        options.update(zip(self.parameters, values))
        for attr in _definition(self.name).attr:
            default = getattr(self.parameters.get(attr.name), "default", None)
            modes = [mode.decode() for mode in attr.allowed_values.list.s]
            if attr.name in options or default is None or attr.name == "use_cudnn_on_gpu":
                continue
            if attr.type == "bool":
                options[attr.name] = self._x.choose(default is True, default is not True)
            elif modes:
                modes.sort(key=lambda mode: mode != default)
                options[attr.name] = self._x.choose(*modes)
        return getattr(tf.raw_ops, self.name)(**options)


def _definition(name):
    return op_def_registry.get_registered_ops()[name] if truth.IS_TF1 else op_def_registry.get(name)


def prepared(fetches, feeds):
    """A function of the feeds' values, with less overhead than `Session.run`."""
    session = tf.get_default_session()
    run = compat.prepare_run(session, *([t.name for t in each] for each in (feeds, fetches)), [])
    return lambda *values: run(
        session, [np.array(value, t.dtype.as_numpy_dtype) for t, value in zip(feeds, values)]
    )


def _default_recipe(op, x):
    required = [p for p in op.parameters.values() if p.default is inspect.Parameter.empty]
    return op(*(x(None, 3) for _ in required))


@contextlib.contextmanager
def fresh_session(is_v2=True):
    """On a new graph, with that version of control flow."""
    version = truth.control_flow_version(is_v2)
    with version, tf.Graph().as_default(), tf.Session(config=_ONE_THREAD) as session:
        yield session


def _as_row(results):
    parts = []
    for y in tf.nest.flatten(results):
        parts += [tf.real(y), tf.imag(y)] if y.dtype.is_complex else [y] * y.dtype.is_floating
    rows = [tf.cast(tf.reshape(y, [1, -1]), tf.float64) for y in parts]
    return rows[0] if len(rows) == 1 else tf.concat(rows, 1)


class Variant:
    """`outputs` are all the op's floating-point results as one float64 row, or None."""

    def __init__(self, name, style, picks):
        self.session, self.x = tf.get_default_session(), Inputs(style, picks)
        try:
            results = RECIPES.get(name, _default_recipe)(_Op(name, self.x), self.x)
            self.outputs = _as_row(results)
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            self.outputs = None
            return
        ops = [op for op in self.session.graph.get_operations() if op.type == name]
        narrow = (tf.float32, tf.complex64)
        # CTC's float64 kernel takes some of its logarithms in float32.
        self.rounds = name == "CTCLoss" or any(t.dtype in narrow for o in ops for t in o.outputs)
        self.shapes = [tuple(variable.shape.as_list()) for variable in self.x.variables]
        counter = itertools.count()
        self._places = [np.reshape([next(counter) for _ in np.ndindex(s)], s) for s in self.shapes]
        try:
            truth.initialize()
            self._run = prepared([self.outputs], [*self.x.parts, self.x.rows])
        except tf.OpError:  # A kernel is missing for this dtype.
            ops = []
        if not ops:
            self.outputs = None

    def split(self, point):
        return [point[places] for places in self._places]

    def values(self, point, rows):
        """None where the op itself fails."""
        try:
            return self._run(*self.split(point), rows)[0][0]
        except tf.OpError:
            return None


@contextlib.contextmanager
def built(name, style, picks):
    with fresh_session():
        yield Variant(name, style, picks)


def variants(name, styles):
    """Styles and picks among which every two choices meet."""
    menus = []
    for style in (Style(tf.float64, True), Style(tf.float32, True)):
        with built(name, style, ()) as variant:
            menus = max(menus, variant.x.menus, key=len)
    first, *others = itertools.product(*map(range, [len(styles), *menus]))
    random.Random(name).shuffle(others)

    def pairs(picks):
        return set(itertools.combinations_with_replacement(enumerate(picks), 2))

    seen, left = set(), [first, *others[:400]]
    while True:
        best = max(left, key=lambda picks: len(pairs(picks) - seen))
        if pairs(best) <= seen:
            return
        seen |= pairs(best)
        yield styles[best[0]], best[1:]
