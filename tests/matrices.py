"""Matrices with known eigenvalues, as hvp_tf's bound operators."""

import numpy as np

from hvp_tf.curvature.symmetric import Factored, Symmetric
from tests.truth import normal


def with_eigenvalues(values):
    turn = np.linalg.qr(normal(len(values), len(values)))[0]
    return turn * values @ turn.T


class Counted(Symmetric):
    def __init__(self, matrix, dtype=np.float64):
        super().__init__(np.dtype(dtype), matrix.shape)
        self.matrix, self.count = matrix.astype(dtype), 0

    def multiply_rows(self, rows):
        self.count += len(rows)
        return rows @ self.matrix


class Known(Factored):
    def __init__(self, matrix):
        super().__init__(matrix.dtype, matrix.shape)
        self.matrix, (self.values, self.vectors) = matrix, np.linalg.eigh(matrix)

    def power_rows(self, rows, exponent):
        return rows @ self.vectors * self.values**exponent @ self.vectors.T

    def logdet(self):
        return np.log(self.values).sum()

    def damped(self, extra):
        return Known(self.matrix + extra * np.eye(len(self.matrix)))
