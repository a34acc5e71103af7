"""PyTorch: double backward on a retained graph. And curvlinops, which builds on it."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from benchmarks import networks
from benchmarks.settings import BOUND, DAMPING, EIGENVALUES, ITERATIONS, TOLERANCE

_OPS = SimpleNamespace(
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    dense=lambda x, matrix, bias: torch.addmm(bias, x, matrix),
    # Both permutations are views: PyTorch sees its own channels-last layout.
    conv=lambda x, filters, bias, stride: functional.conv2d(
        x.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1), bias, stride
    ).permute(0, 2, 3, 1),
    flatten=lambda x: x.reshape(len(x), -1),
    rows=lambda x: x.transpose(0, 1).reshape(-1, x.shape[-1]),
    steps=lambda x, count: x.chunk(count),
    split=lambda x, count: x.chunk(count, dim=1),
    fold=lambda step, state, xs: functools.reduce(step, xs, state),
)


def _flat(parts: Any) -> torch.Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _multiplier(loss: torch.Tensor, weights: list[torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    gradient = _flat(torch.autograd.grad(loss, weights, create_graph=True))
    return lambda v: _flat(torch.autograd.grad(gradient, weights, v, retain_graph=True))


def update(_: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    params = [torch.tensor(array, requires_grad=True) for array in arrays[:-5]]
    x, old_mean, old_log_std, actions, gains = map(torch.from_numpy, arrays[-5:])

    def measure(params: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        *weights, log_std = params
        mean, std, old_std = networks.mlp(_OPS, weights, x), log_std.exp(), old_log_std.exp()
        scores = ((actions - old_mean) / old_std) ** 2 - ((actions - mean) / std) ** 2
        ratio = (scores / 2 + old_log_std - log_std).sum(1).exp()
        kl = ((old_mean - mean) ** 2 + old_std**2) / (2 * std**2) - 0.5 + log_std - old_log_std
        return -(ratio * gains).mean(), kl.sum(1).mean()

    def step() -> torch.Tensor:
        before, kl = measure(params)
        gradient = _flat(torch.autograd.grad(before, params, retain_graph=True))
        product = _multiplier(kl, params)
        solved, residual, direction = torch.zeros_like(gradient), gradient, gradient
        for _ in range(ITERATIONS):
            image, squared = product(direction) + DAMPING * direction, residual @ residual
            length = squared / (direction @ image)
            solved, residual = solved + length * direction, residual - length * image
            direction = residual + residual @ residual / squared * direction
        move = -solved * (2 * BOUND / (solved @ (gradient - residual))).sqrt()
        with torch.no_grad():
            for _ in range(15):
                parts = (parameters_to_vector(params) + move).split([p.numel() for p in params])
                loss, kl = measure([part.view_as(p) for part, p in zip(parts, params)])
                if loss < before and kl <= BOUND:
                    break
                move *= 0.8
        return move

    return step


class _Network(torch.nn.Module):
    def __init__(self, name: str, weights: list[np.ndarray]) -> None:
        super().__init__()
        self._function = networks.NETWORKS[name][0]
        self.weights = torch.nn.ParameterList(map(torch.from_numpy, weights))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._function(_OPS, list(self.weights), x)


def product(name: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    network, (x, labels, v) = _Network(name, arrays[:-3]), map(torch.from_numpy, arrays[-3:])
    multiply = _multiplier(functional.cross_entropy(network(x), labels), list(network.weights))
    return lambda: multiply(v)


def _curvlinops(name: str, arrays: list[np.ndarray]) -> Any:
    from curvlinops import HessianLinearOperator

    network, data = _Network(name, arrays[:-3]), [tuple(map(torch.from_numpy, arrays[-3:-1]))]
    loss, params = torch.nn.CrossEntropyLoss(), list(network.parameters())
    return HessianLinearOperator(network, loss, params, data, check_deterministic=False).to_scipy()


def eigenvalues(name: str, arrays: list[np.ndarray]) -> Callable[[], Any]:
    """As curvlinops's documentation does it. The result is the values, and then one product."""
    from scipy.sparse.linalg import eigsh

    operator, v = _curvlinops(name, arrays), arrays[-1]
    image = operator @ v
    return lambda: np.r_[eigsh(operator, EIGENVALUES, which="LA", tol=TOLERANCE, v0=v)[0], image]
