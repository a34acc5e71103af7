"""What every estimator needs: checked products, seeded vectors and a progress bar."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from hvp_tf.curvature.symmetric import Symmetric
from hvp_tf.errors import HvpError, InputError, InputTypeError
from hvp_tf.graph.settings import check_count
from hvp_tf.solvers.cg import one_blas_thread
from hvp_tf.waiting import progress

# Of the random vectors that are held at once.
_PROBE_BYTES = 2**27


class Products:
    """Vectors are rows here."""

    def __init__(self, bound: Any, seed: int | None = None) -> None:
        try:
            operator = None if hasattr(bound, "bind") else aslinearoperator(bound)
        except (TypeError, ValueError):
            operator = None
        if operator is None:
            raise InputTypeError(
                f"Expected a bound operator, got {type(bound).__name__}. Pass operator.bind(feeds)."
            )
        if operator.shape[0] != operator.shape[1]:
            raise InputError(f"The operator must be symmetric, but has shape {operator.shape}.")
        if not (isinstance(bound, Symmetric) or _is_symmetric(bound, operator)):
            raise InputError(
                "The matrix must be symmetric, and the same in every product. For its symmetric "
                "part, pass (A + A.T) / 2."
            )
        if seed is not None:
            check_count(seed, "seed")
        elif isinstance(bound, Symmetric) and not bound.team.is_alone:
            own = np.random.default_rng().random(1)
            agree = functools.partial(bound.team.combine, own, None, "agree on a seed")
            seed = int(2**40 * bound.team.attempt(agree)[0])
        self.operator: Any = operator
        self.size: int = operator.shape[0]
        self.dtype: Any = np.dtype(np.float32 if operator.dtype == np.float32 else np.float64)
        self.epsilon = float(np.finfo(self.dtype).eps)
        self.random = np.random.default_rng(seed)
        self.count = 0
        self._bar: Any = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        results = _real(self.operator.matmat(rows.astype(self.dtype, copy=False).T)).T
        return np.array(self.counted(results), self.dtype, order="C")

    def counted(self, results: np.ndarray) -> np.ndarray:
        if not np.isfinite(results).all():
            raise HvpError("A product is not finite. hvp_tf.check(operator, feeds) tells where.")
        self.count += len(results)
        if self._bar is not None:
            self._bar.update(len(results))
        return results

    @contextlib.contextmanager
    def working(self, name: str, total: int | None = None) -> Iterator[None]:
        """A bar for long runs. BLAS gets one thread: idle ones spin against TensorFlow's."""
        with one_blas_thread(), progress(name, total, " products") as self._bar:
            yield

    def signs(self, count: int) -> Iterator[np.ndarray]:
        """`count` rows of ±1, a few at a time."""
        for start, stop in self.spans(count):
            bits = self.random.integers(2, size=(stop - start, self.size), dtype=np.int8)
            yield (2 * bits - 1).astype(self.dtype)

    def columns(self) -> Iterator[tuple[int, np.ndarray]]:
        """The whole matrix, a few columns at a time, and the number of the first."""
        for start, stop in self.spans(self.size):
            yield start, self(np.eye(stop - start, self.size, start, self.dtype))

    def spans(self, count: int) -> list[tuple[int, int]]:
        most = max(_PROBE_BYTES // (8 * self.size), 1)
        return [(start, min(start + most, count)) for start in range(0, count, most)]


def _real(products: Any) -> np.ndarray:
    if np.iscomplexobj(products) and np.imag(products).any():
        raise InputError(
            "The matrix must be real. For a Hermitian A, [[A.real, -A.imag], [A.imag, A.real]] has "
            "the same eigenvalues, each twice."
        )
    return np.asarray(products).real


def _is_symmetric(matrix: Any, operator: LinearOperator) -> bool:
    dtype = np.float32 if operator.dtype == np.float32 else np.float64
    probes = np.random.default_rng(0).standard_normal((operator.shape[0], 2)).astype(dtype)
    products = _real(operator.matmat(probes)).astype(np.float64)
    if isinstance(matrix, np.ndarray) or sparse.issparse(matrix):
        entries = (sparse.csr_matrix(matrix) if sparse.issparse(matrix) else matrix) * 1.0
        return not abs(entries - entries.T).max() > 1e-4 * abs(entries).max()
    # Both sides of u·Av = v·Au are about ‖Av‖ in size, for these vectors.
    pairs = np.dot(probes.T, products)
    return not abs(pairs[0, 1] - pairs[1, 0]) > 1e-2 * np.linalg.norm(products)
