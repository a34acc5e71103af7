"""A network namespace that has loopback and nothing else.

Run as a script, this file enters a new one and becomes the command that its arguments name, as the
same user and with no further rights.
"""

from __future__ import annotations

import ctypes
import os
import pathlib
import re
import socket
import struct
import subprocess
import sys
from typing import Sequence

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_NEW_USERS, _NEW_NETWORK = 0x10000000, 0x40000000
_DROP_CAPABILITY = 24
_ADMINISTRATION = 1 << 12 | 1 << 21  # Of the network, and of the system.


def confined(command: Sequence[str]) -> list[str]:
    # By path, since the package may be importable only from here.
    return [sys.executable, "-I", __file__, *command]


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


def _enter() -> None:
    import fcntl

    me, libc = pathlib.Path("/proc/self"), ctypes.CDLL(None, use_errno=True)
    user, group = os.geteuid(), os.getegid()
    (held,) = (int(x, 16) for x in re.findall(rb"CapEff:\s*(\w+)", (me / "status").read_bytes()))
    # A user namespace would cost root its rights over other users' files.
    is_administrator = held & _ADMINISTRATION == _ADMINISTRATION
    if libc.unshare(_NEW_NETWORK if is_administrator else _NEW_NETWORK | _NEW_USERS):
        raise OSError(ctypes.get_errno(), "No namespace")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if not is_administrator:
        (me / "setgroups").write_text("deny")
        (me / "uid_map").write_text(f"{user} {user} 1")
        (me / "gid_map").write_text(f"{group} {group} 1")
        # Its maker has every capability in it, and root would keep them in its command.
        for number in range(64):
            if not held >> number & 1:
                libc.prctl(_DROP_CAPABILITY, ctypes.c_ulong(number))


if __name__ == "__main__":
    _enter()
    os.execvp(sys.argv[1], sys.argv[1:])
