"""Calls that may never return, made on a thread of their own."""

from __future__ import annotations

import concurrent.futures
import threading
from typing import Callable, TypeVar

_Result = TypeVar("_Result")


def in_background(call: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """Unlike an executor's, the thread does not hold up the process's exit."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
