"""One random model with its data, as a user would build it and as a float64 reference."""

import random

import numpy as np
import tensorflow.compat.v1 as tf

from tests import truth
from tests.random_models.layers import (
    SHAPES,
    Builder,
    Inputs,
    Layer,
    random_augmentation,
    random_layers,
)

SUBJECTS = [
    "flat_gradient",
    "Hessian",
    "GaussNewton",
    "Fisher",
    "FiniteDifference",
    "EmpiricalFisher",
    "Jacobian",
    "TrustRegion",
]
SIZE = 24
# Most shortcuts are taken only by these.
_TURNS = [*SUBJECTS, "Hessian", "GaussNewton", "Fisher", "TrustRegion", "TrustRegion"]


class Model:
    """`chosen` settings replace those that the seed gives."""

    def __init__(self, seed, **chosen):
        choices = random.Random(seed)
        self.seed, self.subject = seed, _TURNS[seed % len(_TURNS)]
        (style,) = choices.choices(["any", "recurrent", "rowwise"], [4, 4, 2])
        self.layers = random_layers(choices, style, choices.randint(1, 3 + (style != "recurrent")))
        self.layers.insert(choices.randint(0, 1), Layer("dense"))
        self.layers += [Layer("linear", 1, 3)] * choices.randint(0, 1)
        if style != "rowwise" and choices.random() < 0.25:
            self.layers.insert(0, random_augmentation(choices))
        # A step's loss may stop the derivatives of the layers from this one on.
        is_cut = self.subject == "TrustRegion" and style != "rowwise" and choices.random() < 0.4
        self.cut = choices.randint(2, len(self.layers)) if is_cut else None
        self.dtype = choices.choice([np.float64] * 3 + [np.float32])
        self.trips = choices.choice([0, 1, 2, 2])
        self.knows_rows = choices.random() < 0.3
        self.is_resource, self.is_v2, self.has_one_context = (choices.random() < 0.5 for _ in "abc")
        # Fisher's old policy: stopped, fed as it is, or fed from elsewhere.
        self.old = choices.choice(["stopped", "fed", "moved"][: 2 + (self.subject == "Fisher")])
        self._starts = [choices.choices(["random", "zero", "one"], [8, 1, 1])[0] for _ in SHAPES]
        # A product in the graph, or a bound one; on one feed, or on several.
        self.use = choices.choice(["graph", "bound", "several", "several"])
        if style == "rowwise" and choices.random() < 0.5:  # Only a step joins its batches.
            self.subject, self.use = "TrustRegion", "several"
            self.old = "fed" if self.old == "moved" else self.old
        if self.subject in ("flat_gradient", "Jacobian"):
            self.use = "graph"
        rows = [choices.choice([1, 1, 2, 3, 5]) for _ in range(choices.randint(2, 3))]
        rows = rows if self.use == "several" else rows[:1]
        self.rows = rows[:1] * len(rows) if self.knows_rows else rows
        self.weighting = choices.choice(["rows"] * 4 + ["other", "sum"])
        self.keep_bytes = choices.choice([0, 2000, *[2**20] * 3])
        # Through loops, that takes longer than all the rest.
        self.meets_plain_route = style == "rowwise" or choices.random() < 0.3
        vars(self).update(chosen)

    def __str__(self):
        return str(vars(self))

    @property
    def starts(self):
        ws = [0.7 * truth.normal(*shape, seed=4 * self.seed + i) for i, shape in enumerate(SHAPES)]
        options = [
            {"random": w, "zero": 0 * w, "one": np.eye(3) if w.ndim == 2 else w**0} for w in ws
        ]
        return [np.float32(each[kind]) for each, kind in zip(options, self._starts)]

    @property
    def weights(self):
        return self.rows if self.weighting == "rows" else [0.5, 2, 1][: len(self.rows)]

    @property
    def shares(self):
        """What each feed's mean counts for."""
        is_sum = self.weighting == "sum" and self.use == "several"
        return np.divide(self.weights, 1 if is_sum else sum(self.weights))


class Built:
    """The model in the default graph, on one track of `params` or on two, with its `feeds`."""

    def __init__(self, model, params, draws):
        is_reference, dtype = len(params) == 2, params[0][0].dtype.base_dtype
        shape = [model.rows[0] if model.knows_rows else None, 3]
        data, labels, self.fed_old = (tf.placeholder(dtype, shape) for _ in "abc")
        context = tf.placeholder(dtype, [None, 3])
        trips, one, number = (tf.placeholder(tf.int32, []) for _ in "abc")
        builder, fed = Builder(params, draws), Inputs(data, context, trips, one, (number,))
        middle = builder.network(model.layers[: model.cut], [data] * len(params), fed)
        ends = builder.network(model.layers[model.cut :], middle, fed) if model.cut else middle
        stop = tf.identity if is_reference else tf.stop_gradient
        self.logits, old = ends[0], stop(ends[-1]) if model.old == "stopped" else self.fed_old
        scores = middle[0] + stop(ends[-1] - middle[-1]) if model.cut else self.logits
        log_p, log_old = tf.nn.log_softmax(self.logits), tf.nn.log_softmax(old)
        self.losses = -tf.reduce_sum(
            labels * (tf.nn.log_softmax(scores) if model.cut else log_p), 1
        )
        self.loss = tf.reduce_mean(self.losses)
        self.kl = tf.reduce_mean(tf.reduce_sum(tf.exp(log_old) * (log_old - log_p), 1))

        self.feeds = []
        for index, rows in enumerate(model.rows):
            x, c, y = np.float32(truth.normal(3, rows, 3, seed=3 * model.seed + index))
            feed = {data: x, labels: np.eye(3)[y.argmax(1)], trips: model.trips, one: 1}
            feed.update({context: c[:1] if model.has_one_context else c, number: index})
            # An input that nothing reads could still keep the batches from being joined.
            read = [t for t in feed if t.consumers()]
            self.feeds.append({tensor: feed[tensor] for tensor in read})


class Reference:
    """The model's values, in a graph of its own. `olds` are the old logits, if they are fed."""

    def __init__(self, model, draws, session):
        self._session, self._flats = session, [tf.placeholder(tf.float64, [SIZE]) for _ in "ab"]
        params = [
            [tf.reshape(part, shape) for part, shape in zip(tf.split(flat, [9, 9, 3, 3]), SHAPES)]
            for flat in self._flats
        ]
        self._built, self._shares = Built(model, params, draws), model.shares
        self.start = np.concatenate([np.float64(w).ravel() for w in model.starts])
        self.olds = []

    def __call__(self, point):
        """The loss and the KL of all the feeds, then each example's loss, and then the logits."""
        built, found = self._built, []
        for index, feed in enumerate(built.feeds):
            feed = {**feed, **dict(zip(self._flats, [point, self.start]))}
            feed.update(zip([built.fed_old], self.olds[index:]))
            found.append(
                self._session.run([built.loss, built.kl, built.losses, built.logits], feed)
            )
        loss, kl, losses, logits = zip(*found)
        means = [self._shares @ loss, self._shares @ kl]
        return np.concatenate([means, *losses, *map(np.ravel, logits)])
