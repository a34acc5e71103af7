"""The places where derivatives break. Each family gives values for an input of any shape."""

import numpy as np


def _apart(random, shape):
    size = int(np.prod(shape))
    return (0.15 + 0.7 * (random.permutation(size) + random.rand()) / max(size, 1)).reshape(shape)


def _signed(random, shape):
    return _apart(random, shape) * random.choice([-2, 2], shape)


def _matrices(make):
    def family(random, shape):
        if len(shape) < 2:
            return _signed(random, shape)
        stack = [make(random, max(shape[-2:])) for _ in range(int(np.prod(shape[:-2])))]
        return np.array(stack)[:, : shape[-2], : shape[-1]].reshape(shape)

    return family


def _low_rank(random, size, rank):
    return random.randint(-2, 3, (size, rank)) @ random.randint(-2, 3, (rank, size)) / 2


NUMBERS = {
    "apart": _apart,
    "signed": _signed,
    "negative": lambda random, shape: -3 * _apart(random, shape),
    "large": lambda random, shape: 5 * _signed(random, shape),
    "zeros": lambda random, shape: np.zeros(shape),
    "some zeros": lambda random, shape: _apart(random, shape) * random.randint(2, size=shape),
    "ones": lambda random, shape: np.ones(shape),
    "ties": lambda random, shape: random.choice([0.25, 0.5], shape),
    "whole": lambda random, shape: random.randint(-1, 4, shape) * 1.0,
}
MATRICES = {
    "identity": _matrices(lambda random, n: np.eye(n)),
    "permutation": _matrices(lambda random, n: np.roll(np.eye(n), 1, 0)),
    "orthogonal": _matrices(lambda random, n: np.linalg.qr(random.randn(n, n))[0]),
    "diagonal": _matrices(lambda random, n: np.diag(1.0 + np.arange(n))),
    "unsymmetric": _matrices(lambda random, n: random.rand(n, n) + np.diag(n + np.arange(n))),
    "singular": _matrices(lambda random, n: _low_rank(random, n, max(n - 1, 1))),
    "rank one": _matrices(lambda random, n: _low_rank(random, n, 1)),
}
# Differences take steps in proportion to these families' scale.
SMALL = {
    "tiny": lambda random, shape: 1e-6 * _signed(random, shape),
    "near ties": lambda random, shape: 0.25 + 1e-5 * _signed(random, shape),
}
_FAMILIES = {**NUMBERS, **MATRICES, **SMALL}


def points(shapes, seed):
    """A name, a scale and the flat inputs. All of them are exact in float32."""
    random = np.random.RandomState(seed)
    has_matrix = any(len(shape) > 1 for shape in shapes)
    names = [name for name in _FAMILIES if has_matrix or name not in MATRICES]
    mixtures = [[name] * len(shapes) for name in names]
    for index in range(len(shapes)) if 1 < len(shapes) < 6 else ():
        for name in ("zeros", "whole"):
            mixtures.append([name if i == index else "apart" for i in range(len(shapes))])
    for mixture in mixtures:
        parts = [np.ravel(_FAMILIES[name](random, shape)) for name, shape in zip(mixture, shapes)]
        flat = np.concatenate(parts).astype(np.float32).astype(np.float64)
        yield " and ".join(dict.fromkeys(mixture)), 1e-6 if mixture[0] in SMALL else 1.0, flat
