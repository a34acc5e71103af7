"""A network namespace that has loopback and nothing else.

Run as a script inside a new namespace, this file brings loopback up and becomes the command that
its arguments name.
"""

from __future__ import annotations

import os
import socket
import struct
import subprocess
import sys
from typing import Sequence

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def confined(command: Sequence[str]) -> list[str]:
    # By path, since the package may be importable only from here.
    return ["unshare", "--map-root-user", "--net", sys.executable, "-I", __file__, *command]


def can_confine() -> bool:
    try:
        return subprocess.run(confined(["true"]), capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def free_ports(count: int) -> list[int]:
    sockets = [socket.socket() for _ in range(count)]
    try:
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]
    finally:
        for each in sockets:
            each.close()


if __name__ == "__main__":
    import fcntl

    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
