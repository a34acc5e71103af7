"""Each batching rule against the op's values, and on the two routes that differentiate by it."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from hvp_tf.compile.rebatch import on_rows
from hvp_tf.graph.copier import clone
from hvp_tf.rules.batching import Effect, aligned, broadcasting
from hvp_tf.rules.rows import batchings, to_result
from hvp_tf.rules.rule import Rule
from hvp_tf.rules.table import RULES
from tests import truth
from tests.autodiff.test_sequences import has_loop_of_ours
from tests.sweep.differences import Differences
from tests.sweep.measure import differentiable_ops
from tests.sweep.recipes import RECIPES, ROWS
from tests.sweep.variants import Style, built, variants

CUBE = None, ROWS, ROWS
PLACES = [[2, 0, 0], [1, 1, 2], [0, 2, 1]]
# All sizes are equal, so no shape tells these from their near misses, which mix the rows.
ALONG_AXES = {
    "All Any": lambda op, x: tf.cast(op(x(*CUBE) > 0.3, x.choose(1, 0, [0, -1])), x.dtype),
    "ArgMax ArgMin": lambda op, x: tf.cast(op(x(*CUBE), x.choose(1, -1, 0)), x.dtype),
    "BatchMatMul": lambda op, x: op(x(*CUBE), x(*CUBE)),
    "BatchMatMulV2": lambda op, x: op(x(*CUBE), x(*x.choose(CUBE, [1, 3, 3], [3, 3]))),
    "BroadcastTo": lambda op, x: op(x(*x.choose([None, 1], [1, 3], [3])), [3, 3]),
    "ConcatV2": lambda op, x: op([x(*CUBE), x(*CUBE)], x.choose(1, -1, 0, -3)),
    "Cumprod Cumsum CumulativeLogsumexp": lambda op, x: op(x(*CUBE), x.choose(1, -1, 0, -3)),
    "Einsum": lambda op, x: op(
        *x.choose(
            ([x(*CUBE), x(3, 3)], "bti,ij->btj"),
            ([x(*CUBE), x(3, 3)], "...i,ji->...j"),
            ([x(*CUBE), x(*CUBE)], "bij,bkj->bki"),
            ([x(*CUBE), x(*CUBE)], "bij,ibk->bkj"),
            ([x(*CUBE), x(*CUBE)], "...i,...i->..."),
            ([x(*CUBE), x(3, 3)], "bbi,ij->bj"),
            ([x(None, 3), x(3, 3)], "bi,ij->bbj"),
            ([x(*CUBE)], "bij->jbi"),
        )
    ),
    "ExpandDims": lambda op, x: op(x(*CUBE), x.choose(1, -1, 0, -4)),
    "GatherV2": lambda op, x: op(
        x(*CUBE),
        *x.choose(
            ([2, 0, 0], 1),
            ([2, 0, 0], -1),
            ([2, 0, 0], 0),
            (PLACES, -3),
            (PLACES, 1),
            (PLACES, 1, 1),
            (PLACES, 2, 1),
        ),
    ),
    "MatMul": lambda op, x: op(x(None, 3), x(*x.choose([3, 3], [None, 3]))),
    "EuclideanNorm Max Mean Min Prod Sum": lambda op, x: op(
        x(*CUBE), x.choose(1, [1, -1], 0, [2, -3])
    ),
    "OneHot": lambda op, x: op(PLACES, 3, x(), x(), x.choose(-1, 0, 1)),
    "Pack": lambda op, x: op([x(*CUBE)] * 3, axis=x.choose(1, -1, 0, -4)),
    "Pad": lambda op, x: op(x(None, 3), x.choose([[0, 0], [1, 2]], [[1, 0], [0, 0]])),
    "Reshape": lambda op, x: op(x(*CUBE), x.choose([-1, 9], [3, 1, 9], [-1, 3], [3, -1])),
    "ReverseV2": lambda op, x: op(x(*CUBE), x.choose([1], [0], [-1, 1])),
    "Roll": lambda op, x: op(x(*CUBE), 1, x.choose(1, 0, -1)),
    "Select SelectV2": lambda op, x: op(
        x(*x.choose([None, 3], [None])) > 0.4, x(None, 3), x(None, 3)
    ),
    "Slice": lambda op, x: op(x(None, 3), *x.choose([[0, 1], [-1, 2]], [[1, 0], [-1, 3]])),
    "Split": lambda op, x: op(x.choose(1, -1, 0, -3), x(*CUBE), 3),
    "SplitV": lambda op, x: op(x(*CUBE), [2, 1], x.choose(1, -1, 0, -3), 2),
    "Squeeze": lambda op, x: op(x(None, 1, 3), axis=x.choose([1], [-2])),
    "StridedSlice": lambda op, x: x(*CUBE)[
        x.choose(
            np.s_[:, 1],
            np.s_[..., 1:],
            np.s_[::-1],
            np.s_[1],
            np.s_[..., ::-1, :, :],
            np.s_[None, :, 1],
            np.s_[:, None, ..., 0],
            np.s_[1:, ::2],
        )
    ],
    "StridedSliceGrad": lambda op, x: (
        lambda part, masks: op([tf.shape(part)[0], 4], [0, 1], [0, 4], [1, 1], part, *masks)
    )(x(None, 3), x.choose([1, 1], [0, 0, 1])),
    "Tile": lambda op, x: op(x(None, 3), x.choose([1, 2], [2, 1])),
    "Transpose": lambda op, x: op(
        x(*CUBE), x.choose([0, 2, 1], [1, 0, 2], [1, 2, 0], tf.invert_permutation([1, 2, 0]))
    ),
    "Unpack": lambda op, x: op(x(*CUBE), 3, x.choose(1, -1, 0, -3)),
}
OWN_RECIPES = {name: recipe for names, recipe in ALONG_AXES.items() for name in names.split()}
BATCHED = [
    name
    for name in sorted({*differentiable_ops(), *OWN_RECIPES}.intersection(RULES) - {"Cast"})
    if hasattr(tf.raw_ops, name) and (RULES[name].batching or RULES[name].is_elementwise)
]
ELEMENTWISE = [
    name
    for name in BATCHED
    if RULES[name].batching in (None, aligned, broadcasting) and name not in OWN_RECIPES
]
IN_LOOPS = [name for name in BATCHED if RULES[name].in_loops is not Rule().in_loops]
IN_LOOPS = sorted({*IN_LOOPS, "Select", "SelectV2"} - {"Tile"})  # That is only for masks.
FILL_GAPS = "DivNoNan", "MulNoNan", "Xdivy"
# These have no rows in their results, no float64 kernel or no derivative.
UNFIT = "All Any ArgMax ArgMin BiasAddGrad Conv2DBackpropFilter FusedBatchNorm LRN OneHot"
# Its kernel may clear the buffer that it reads, so its values are no truth.
UNFIT += " MaxPoolGradGrad"
UNFIT += " Einsum EuclideanNorm" * truth.IS_TF1  # It has no gradient for these.


def each_of(names):
    cases = [pytest.param(name, marks=pytest.mark.thorough(name != "Slice")) for name in names]
    return pytest.mark.parametrize("name", cases)


def by_row(tensor):
    return tf.reduce_sum(tf.sin(tensor + 1), list(range(1, tensor.shape.rank)))


class Trial:
    """A variant's op, a point where it has values, and two directions from there."""

    def __init__(self, variant, name):
        size = sum(int(np.prod(shape)) for shape in variant.shapes)
        self._variant, (self.u, self.v) = variant, truth.normal(2, size)
        ops = [op for op in variant.session.graph.get_operations() if op.type == name]
        self.op = ops[-2 if name == "Reshape" else -1]  # One more makes the variant's outputs.
        self.variables, spread = variant.x.variables, np.random.RandomState(1).rand(size) / 2 + 0.2
        points = (p for p in (spread, spread + 1) if variant.values(p, ROWS) is not None)
        self.point = next((p for p in points if np.isfinite(variant.values(p, ROWS)).all()), None)

    def feed(self, point):
        x = self._variant.x
        return {x.rows: ROWS, **dict(zip(x.parts, self._variant.split(point)))}

    def differences(self, tensor):
        def values(point):
            return np.ravel(tensor.eval(self.feed(point)))

        return Differences(values, self.point, self.u, self.v, 1e-4, 2e-16)


@pytest.fixture
def trials(name, monkeypatch):
    """Each is open only until the next. One variant is enough for an elementwise op."""
    if name in OWN_RECIPES:
        monkeypatch.setitem(RECIPES, name, OWN_RECIPES[name])

    def each():
        for style, picks in variants(name, [Style(tf.float64, False)]):
            with built(name, style, picks) as variant:
                trial = variant.outputs is not None and Trial(variant, name)
                if trial and trial.point is not None:
                    yield trial
                    if name in ELEMENTWISE:
                        return

    found = each()
    yield itertools.islice(found, 8)
    found.close()


def assert_claim_holds(op, way, inputs, results):
    """On some of the rows in another order, or else on each row alone."""

    def picked(rows):
        values = list(inputs)
        for place, axis in way.inputs.items():
            values[place] = np.take(values[place], rows, axis, mode="wrap")
        return list(map(tf.constant, values))

    def blocks(size):
        return np.concatenate([size * block + np.arange(size) for block in (last, 0, last, 0)])

    if way.axis is not None:
        last = results[0].shape[way.axis] // way.scale.numerator - 1
        found = on_rows(op, way, picked(blocks(way.scale.denominator)))
        for copy, result in zip(found, results):
            expected = np.take(result, blocks(way.scale.numerator), way.axis)
            np.testing.assert_allclose(copy.eval(), expected, 1e-4, 1e-5)
    elif way.effect in (Effect.SUMS, Effect.AVERAGES):
        place, axis = next(iter(way.inputs.items()))
        terms = [clone(op, picked([row]))[0].eval() for row in range(inputs[place].shape[axis])]
        combine = np.sum if way.effect is Effect.SUMS else np.mean
        np.testing.assert_allclose(combine(terms, 0), results[0], 1e-4, 1e-5)


@each_of(BATCHED)
def test_what_a_rule_says_of_each_axis(name, monkeypatch):
    if name in OWN_RECIPES:
        monkeypatch.setitem(RECIPES, name, OWN_RECIPES[name])
    claims = 0
    for style, picks in itertools.islice(variants(name, [Style(tf.float32, False)]), 12):
        with built(name, style, picks) as variant:
            trial = variant.outputs is not None and Trial(variant, name)
            for way in batchings(trial.op) if trial and trial.point is not None else ():
                tensors = list(trial.op.inputs), trial.op.outputs[way.results]
                values = variant.session.run(tensors, trial.feed(trial.point))
                assert_claim_holds(trial.op, way, *values)
                claims += 1
    assert claims


@each_of([name for name in BATCHED if not name.startswith(tuple(UNFIT.split()))])
def test_each_examples_gradient(name, trials):
    is_taken = False
    for trial in trials:
        losses = by_row(trial.op.outputs[0])
        found = hvp_tf.per_example_gradients(losses, trial.variables).eval(trial.feed(trial.point))
        d = trial.differences(losses)
        assert (abs(found @ trial.u - d.along_u) <= d.slope_doubt + 1e-8)[d.is_smooth].all()
        is_taken |= bool(to_result(trial.op.outputs[0])) and d.is_smooth.any()
    assert is_taken


def in_a_loop(op):
    """Long enough to be compiled. The state scales the op's input, and follows its result."""
    index = [tensor.dtype for tensor in op.inputs].index(tf.float64)
    x = op.inputs[index]

    def step(count, state):
        inputs = [
            t if tf.get_static_value(t) is None else tf.get_static_value(t) for t in op.inputs
        ]
        inputs[index] = x * (1 + tf.tanh(state) / 50)
        result = clone(op, list(map(tf.convert_to_tensor, inputs)))[0]
        change = by_row(result)[(..., *[None] * (x.shape.rank - 1))]
        after = tf.tanh(state / 2 + 0.3 * change)
        after.set_shape(x.shape)
        return count + 1, after

    return tf.while_loop(lambda count, _: count < 32, step, [0, x])[1]


@each_of([*ELEMENTWISE, *IN_LOOPS])
def test_a_product_through_a_loop(name, trials, tuned_at_once):
    is_taken = False
    for trial in trials:
        feed = trial.feed(trial.point)
        if len(trial.op.outputs[0].eval(feed)) == ROWS:
            loss = tf.reduce_sum(by_row(in_a_loop(trial.op)))
            hessian = hvp_tf.Hessian(loss, trial.variables)
            found, d = trial.u @ (hessian.bind(feed) @ trial.v), trial.differences(loss)
            assert (abs(found - d.bend) <= 10 * d.bend_doubt + 1e-6)[d.is_smooth].all()
            # Beside an op that fills a gap, the test of smoothness keeps TensorFlow's loops.
            is_opened = hessian.traced()[0].sequences.ties if name in FILL_GAPS else None
            is_taken |= bool(is_opened or has_loop_of_ours(hessian)) and d.is_smooth.any()
    assert is_taken
