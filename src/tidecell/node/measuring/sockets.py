"""The bytes that each TCP connection has carried, from the kernel's socket diagnostics."""

import socket
import struct
from collections.abc import Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED = 1 << 1
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_INODE_AT, _ATTRIBUTES_AT = 68, 72  # In `inet_diag_msg`.
_BYTES_AT = 120  # In `tcp_info`: those acknowledged, and then those received.


def bytes_by_socket() -> dict[int, int] | None:
    """By inode. None if the kernel will not say."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1)
            return dict(
                each for f in (socket.AF_INET, socket.AF_INET6) for each in _dump(kernel, f)
            )
    except OSError:
        return None


def _dump(kernel: socket.socket, family: int) -> Iterator[tuple[int, int]]:
    wanted = struct.pack(
        "=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _ESTABLISHED
    )
    head = _HEADER.pack(_HEADER.size + len(wanted), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    kernel.send(head + wanted)
    while True:
        data, start = kernel.recv(2**16), 0
        while start < len(data):
            length, kind, *_ = _HEADER.unpack_from(data, start)
            body, start = data[start + _HEADER.size : start + length], start + _aligned(length)
            if kind != _SOCK_DIAG_BY_FAMILY:
                code = -struct.unpack_from("=i", body)[0]
                if code and family == socket.AF_INET:
                    raise OSError(code, "no socket diagnostics")
                return
            yield from _totals(body)


def _totals(body: bytes) -> Iterator[tuple[int, int]]:
    start = _ATTRIBUTES_AT
    while start < len(body):
        length, kind = _ATTRIBUTE.unpack_from(body, start)
        if kind == _INET_DIAG_INFO:
            counts = struct.unpack_from("=QQ", body, start + _ATTRIBUTE.size + _BYTES_AT)
            yield struct.unpack_from("=I", body, _INODE_AT)[0], sum(counts)
        start += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
