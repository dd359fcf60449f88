"""Reserves ports for workers, and closes them to other machines before the workers start.

TensorFlow's server listens on every interface, whatever its address says, and has no setting
against that. It can, however, share its port with other sockets (`SO_REUSEPORT`). Linux lets the
first socket on a shared port attach a program that picks the socket for each new connection.

So a *guard*, a socket that never accepts a connection, takes the port first. Its program picks the
server for what arrives through the loopback interface, and the guard for everything else. That
needs no privileges and names no address, so it also covers addresses that are added later.
"""

import contextlib
import ctypes
import dataclasses
import select
import socket
import struct
import sys
from collections.abc import Iterator

# These numbers are Linux's, from `asm-generic/socket.h` and `linux/filter.h`.
_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ARRIVAL_INTERFACE = 0xFFFFF008
_GUARD, _SERVER = 0, 1  # The sockets of a port are numbered in the order in which they listen.
_NO_INTERFACE = 0
_TRIAL_CONNECTIONS = 32


@dataclasses.dataclass(frozen=True)
class Port:
    """Holds the port of one worker, and the guards that close it to other machines.

    Attributes:
        guards: File descriptors that the worker inherits, so that they last as long as its server.
    """

    number: int
    guards: tuple[int, ...] = ()

    @property
    def environment(self) -> dict[str, str]:
        """Returns the environment variables that let the worker share the port with its guards."""
        return {"TF_GRPC_REUSE_PORT": "true"} if self.guards else {}


@contextlib.contextmanager
def closed_ports(count: int) -> Iterator[list[Port]]:
    """Yields free ports that only this machine can reach, for as long as their guards are open."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(count):
            number, guards = 0, [stack.enter_context(socket.socket(f)) for f in _families()]
            for guard in guards:
                number = _guard(guard, "", number, socket.if_nametoindex("lo"))
            ports.append(Port(number, tuple(guard.fileno() for guard in guards)))
        yield ports


@contextlib.contextmanager
def open_ports(count: int) -> Iterator[list[Port]]:
    """Yields free ports that have no guards."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.bind(("127.0.0.1", 0))
        ports = [Port(holder.getsockname()[1]) for holder in holders]
    yield ports


def obstacle() -> str | None:
    """Returns why this system cannot close a port, or None if a trial shows that it can."""
    if sys.platform != "linux":
        return "that needs Linux"
    try:
        # Some sandboxes take any socket option and ignore it.
        allowed, forbidden = map(_count_arrivals, (socket.if_nametoindex("lo"), _NO_INTERFACE))
    except OSError as error:
        return f"the system refuses to steer connections: {error}"
    if allowed < _TRIAL_CONNECTIONS or forbidden:
        return "the system ignores the program that steers connections"
    return None


def _families() -> list[socket.AddressFamily]:
    """Returns the kinds of guard to open, since a program covers only sockets of its own kind.

    gRPC opens one socket for both IPv6 and IPv4 if it can bind `::1`, and else one for IPv4. In the
    first case an IPv4 guard would take the workers' own connections, so there must be none.
    """
    if not socket.has_dualstack_ipv6():
        return [socket.AF_INET]
    with socket.socket(socket.AF_INET6) as trial:
        try:
            trial.bind(("::1", 0))
        except OSError:
            return [socket.AF_INET6, socket.AF_INET]  # IPv6 may be turned on later.
    return [socket.AF_INET6]


def _guard(guard: socket.socket, host: str, port: int, interface: int) -> int:
    """Makes a socket take every connection that does not come from `interface`.

    Returns the socket's port, which is a free one if `port` is 0.
    """
    if guard.family == socket.AF_INET6:
        guard.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    # Bind before setting SO_REUSEPORT, or the port could be one that another job shares.
    if not port:
        guard.bind((host, 0))
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        guard.setsockopt(socket.SOL_SOCKET, option, 1)
    if port:
        guard.bind((host, port))
    port = guard.getsockname()[1]
    guard.listen(1)
    instructions = [
        (_LOAD, 0, 0, _ARRIVAL_INTERFACE),
        (_JUMP_IF_EQUAL, 0, 1, interface),
        (_RETURN, 0, 0, _SERVER),
        (_RETURN, 0, 0, _GUARD),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    guard.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
    # Two connections fill the guard's queue, and it then answers nobody. A worker that calls
    # before its peer's server is up therefore tries again, and does not wait in the queue.
    for _ in range(2):
        with contextlib.suppress(TimeoutError):
            socket.create_connection(("127.0.0.1", port), timeout=1).close()
    return port


def _count_arrivals(interface: int) -> int:
    """Returns how many trial connections over loopback reach a server behind a guard."""
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        address = "127.0.0.1", _guard(keep(socket.socket()), "127.0.0.1", 0, interface)
        server = keep(socket.create_server(address, reuse_port=True))
        for _ in range(_TRIAL_CONNECTIONS):
            client = keep(socket.socket())
            client.setblocking(False)
            client.connect_ex(address)
        count, patience = 0, 0.05 if interface == _NO_INTERFACE else 0.5
        while count < _TRIAL_CONNECTIONS and select.select([server], [], [], patience)[0]:
            server.accept()[0].close()
            count += 1
        return count
