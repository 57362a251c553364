"""Asks Linux which account holds the other end of a TCP connection on this machine (see sock_diag(7))."""

import socket
import struct
import sys

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_ANY_STATE, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
# The end of `struct inet_diag_msg`.
_UID_AND_INODE = struct.Struct("=64xII")


def account_at(theirs: tuple[str, int], ours: tuple[str, int]) -> int | None:
    """None if that end has been closed, or if the system cannot say."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in theirs[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, end[0]) for end in (theirs, ours))
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY_STATE)
    query += struct.pack("!HH16s16s4x8s", theirs[1], ours[1], *hosts, _NO_COOKIE)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = _UID_AND_INODE.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed has no inode, and may show root as its owner.
    return int(uid) if inode else None
