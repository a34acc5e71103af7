"""The ways to compute a product. Pickled reports name this module."""

import enum


class Route(enum.IntEnum):
    """How products were computed."""

    GAUSS_NEWTON = 0
    HESSIAN = 1
    FINITE_DIFFERENCE = 2
    # By an `hvp_approach` object of a drop-in optimizer.
    CALLBACK = 3
    # With no products: `LevenbergMarquardt` has factored JᵀJ, or JJᵀ.
    NORMAL_EQUATIONS = 4
    DUAL = 5
