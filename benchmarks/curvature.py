"""Hessian products beside JAX and PyTorch, and eigenvalues beside curvlinops and SciPy."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import hvp_tf
from benchmarks import networks
from benchmarks.peer import Peer
from benchmarks.settings import EIGENVALUES, TOLERANCE, gap, print_row, ratio, take_turns, timer

flags.DEFINE_list("products", list(networks.NETWORKS), "The networks for single products.")
flags.DEFINE_list("eigenvalues", ["mlp", "conv"], "The networks for eigenvalues.")
flags.DEFINE_integer("rows", 1024, "Digits, enlarged to 16×16.")

_OPS = SimpleNamespace(
    tanh=tf.tanh,
    sigmoid=tf.sigmoid,
    dense=lambda x, matrix, bias: tf.nn.bias_add(tf.matmul(x, matrix), bias),
    conv=lambda x, filters, bias, stride: tf.nn.bias_add(
        tf.nn.conv2d(x, filters, stride, "VALID"), bias
    ),
    flatten=lambda x: tf.reshape(x, [-1, x.shape[1:].num_elements()]),
    rows=lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, x.shape[-1]]),
    steps=lambda x, count: tf.reshape(x, [count, -1, x.shape[-1]]),
    split=lambda x, count: tf.split(x, count, axis=1),
    fold=lambda step, state, xs: tf.foldl(step, xs, state),
)


class Trained:
    """A network after a little training, in the default session, and the same as arrays."""

    def __init__(self, name: str) -> None:
        function, shape, _ = networks.NETWORKS[name]
        digits, rows = load_digits(), flags.FLAGS.rows
        images = np.kron(digits.images[:rows] / 16, np.ones((2, 2))).reshape(-1, *shape)
        x, labels = tf.placeholder(tf.float32, [None, *shape]), tf.placeholder(tf.int64, [None])
        self.variables = list(map(tf.Variable, networks.initial_weights(name)))
        # One-hot, since 1.15's plain tf.gradients cannot go twice through the sparse form.
        log_p = tf.nn.log_softmax(function(_OPS, self.variables, x))
        self.loss = -tf.reduce_mean(tf.reduce_sum(tf.one_hot(labels, networks.CLASSES) * log_p, 1))
        self.feed = {x: images.astype(np.float32), labels: digits.target[:rows].astype(np.int64)}
        train, session = tf.train.AdamOptimizer(3e-3).minimize(self.loss), tf.get_default_session()
        hvp_tf.initialize_uninitialized()
        for some in np.random.RandomState(0).randint(rows, size=(100, 32)):
            session.run(train, {tensor: value[some] for tensor, value in self.feed.items()})
        self.hessian = hvp_tf.Hessian(self.loss, self.variables)
        self.v = np.random.RandomState(1).randn(self.hessian.shape[0]).astype(np.float32)
        self.arrays = [*session.run(self.variables), *self.feed.values(), self.v]

    def plain(self) -> LinearOperator:
        """Two calls of tf.gradients, a run for each product."""
        params, session = self.hessian.params, tf.get_default_session()
        v = tf.placeholder(tf.float32, [params.size])
        slopes = tf.gradients(self.loss, self.variables)
        product = params.flatten(tf.gradients(slopes, self.variables, params.unflatten(v)))
        return LinearOperator(
            self.hessian.shape,
            lambda x: session.run(product, {**self.feed, v: x}),
            dtype=np.float32,
        )


def compare_products(name: str) -> None:
    model = Trained(name)
    bound = model.hessian.build().bind(model.feed)
    peers = {
        kind: Peer(f"benchmarks.{kind}_peer", "product", name, model.arrays)
        for kind in ("jax", "torch")
    }
    worst = max(gap(bound @ model.v, p.result, 1e-4, f"{n}'s product") for n, p in peers.items())
    times = take_turns(
        {"ours": timer(lambda: bound @ model.v), **{n: p.time for n, p in peers.items()}}, 4
    )
    ratios = (ratio(times[kind], times["ours"]) for kind in peers)
    print_row(
        name, f"{len(model.v):,}", f"{1e3 * np.median(times['ours']):.1f}", *ratios, f"{worst:.0e}"
    )
    for peer in peers.values():
        peer.close()


def compare_eigenvalues(name: str) -> None:
    """Each peer runs with one BLAS thread and with all. The faster setting counts."""
    model = Trained(name)
    plain = model.plain()

    def ours(find_repeats: bool = True) -> Any:
        bound, options = model.hessian.bind(model.feed), {"find_repeats": find_repeats}
        return hvp_tf.spectrum.eigenpairs(bound, EIGENVALUES, tolerance=TOLERANCE, **options)[0]

    def scipy(threads: int | None, tolerance: float = TOLERANCE) -> Any:
        with threadpool_limits(threads, "blas"):
            return eigsh(plain, EIGENVALUES, which="LA", tol=tolerance, v0=model.v)[0]

    peers = [
        Peer("benchmarks.torch_peer", "eigenvalues", name, model.arrays, **setting)
        for setting in ({"OPENBLAS_NUM_THREADS": "1"}, {})
    ]
    values, image = np.split(peers[0].result, [EIGENVALUES])
    value_gap = np.abs(ours() / values - 1).max()
    gap(scipy(1), values, 1e-4, "SciPy's spectrum")
    gap(ours(), values, 1e-4, "Our spectrum")
    product_gap = gap(model.hessian.bind(model.feed) @ model.v, image, 1e-4, "Our product")
    own = [ours, lambda: ours(False), lambda: scipy(1), lambda: scipy(None), lambda: scipy(1, 0)]
    sides = [*map(timer, own), *(peer.time for peer in peers)]
    times = list(take_turns(dict(enumerate(sides)), 10, rounds=3).values())
    theirs = [min(times[5:], key=np.median), min(times[2:4], key=np.median), times[4]]
    for label, mine in zip((name, f"{name}, no search"), times):
        ratios, gaps = (
            (ratio(each, mine) for each in theirs),
            f"{value_gap:.0e} / {product_gap:.0e}",
        )
        print_row(label, f"{np.median(mine):.2f}", *ratios, gaps)
    for peer in peers:
        peer.close()


def main(_: Sequence[str]) -> None:
    print(f"TensorFlow {tf.__version__}. Ratios are times faster than the peer.")
    tables = (
        (
            compare_products,
            flags.FLAGS.products,
            ["Parameters", "Product, ms", "JAX", "PyTorch", "Gap"],
        ),
        (
            compare_eigenvalues,
            flags.FLAGS.eigenvalues,
            ["Top ten, s", "curvlinops", "SciPy", "SciPy, default tolerance", "Gaps"],
        ),
    )
    for compare, names, columns in tables:
        print_row("Network", *columns, is_header=True)
        for name in names:
            with tf.Graph().as_default(), tf.Session():
                compare(name)


if __name__ == "__main__":
    app.run(main)
