"""What every side is asked for, and how their times are compared."""

from __future__ import annotations

import time
from typing import Any, Callable, Mapping

import numpy as np

BOUND, DAMPING, ITERATIONS = 0.01, 0.01, 10
EIGENVALUES, TOLERANCE = 10, 1e-4


def timer(work: Callable[[], Any]) -> Callable[[], float]:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return timed


def take_turns(
    sides: Mapping[str, Callable[[], float]], seconds: float, rounds: int = 5
) -> dict[str, np.ndarray]:
    """Each side's times, over at least so many rounds and seconds."""
    times, deadline = [], time.monotonic() + seconds
    while len(times) < rounds or time.monotonic() < deadline:
        times.append([side() for side in sides.values()])
    return dict(zip(sides, np.transpose(times)))


def ratio(slower: np.ndarray, faster: np.ndarray) -> str:
    """The median of the rounds' ratios, and its quartiles."""
    low, middle, high = np.percentile(slower / faster, [25, 50, 75])
    return f"**{middle:.2f}** ({low:.2f}–{high:.2f})"


def gap(found: np.ndarray, expected: np.ndarray, allowed: float, what: str) -> float:
    distance = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not distance < allowed:
        raise SystemExit(f"{what} differs by {distance:.1e}.")
    return distance


def print_row(*cells: Any, is_header: bool = False) -> None:
    print("\n" * is_header + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_header:
        print("|---" * len(cells) + "|")
