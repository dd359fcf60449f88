"""Keeps other machines from reaching a worker's port.

TensorFlow's server listens on every interface, whatever its address says, and has no setting
against that. Linux lets a parent borrow its child's socket, and tie it to one interface.
"""

import ctypes
import errno
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

_PIDFD_GETFD = 438  # The number of this system call. Python has no function for it.
_SECONDS_BETWEEN_LOOKS = 0.02
# The process may end, or close a descriptor, while it is looked at.
_GONE = (errno.EACCES, errno.EBADF, errno.ENOENT, errno.ENOTSOCK, errno.ESRCH)


def confine(process: subprocess.Popen[bytes], port: int) -> None:
    """Waits until `process` has opened `port`, and ties that to loopback.

    Raises:
        OSError: If the system does not allow it.
    """
    if sys.platform != "linux":
        raise OSError("it takes Linux")
    while process.returncode is None:
        try:
            if _tie(process.pid, port):
                return
        except OSError as error:
            if error.errno not in _GONE:
                raise
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _tie(pid: int, port: int) -> bool:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if os.readlink(link).startswith("socket:"):
            with socket.socket(fileno=_borrow(pid, int(link.name))) as borrowed:
                is_internet = borrowed.family in (socket.AF_INET, socket.AF_INET6)
                listens = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_internet and listens and borrowed.getsockname()[1] == port:
                    borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    return True
    return False


def _borrow(pid: int, descriptor: int) -> int:
    handle = os.pidfd_open(pid)
    try:
        copy = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, handle, descriptor, 0)
    finally:
        os.close(handle)
    if copy < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return copy
