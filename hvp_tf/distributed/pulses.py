"""Tells a dead task from a slow one, so that a job which is being stopped need not wait for it."""

from __future__ import annotations

import socket
import time

from hvp_tf.distributed.tasks import split_address

_SILENT_SECONDS = 2.0


class Pulses:
    def __init__(self) -> None:
        self._last: dict[str, tuple[object, float]] = {}

    def is_dead(self, address: str, beat: object) -> bool:
        """A simulator that holds Python's lock also silences a task, but its port stays open."""
        now = time.monotonic()
        before, since = self._last.get(address, (None, now))
        if beat != before:
            self._last[address] = beat, now
            return False
        return now > since + _SILENT_SECONDS and is_closed(address)


def is_closed(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=1).close()
    except OSError as error:
        return not isinstance(error, socket.timeout)
    return False
