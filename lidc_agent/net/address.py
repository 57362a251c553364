"""Addresses: HOST:PORT, the path of a socket, or an agent's name on an NDN network."""

import re

from lidc_agent.errors import UsageError

# The address of an agent that is reached through NFD is this, followed by its uid.
ON_NDN = "ndn:"
WILDCARDS = ("0.0.0.0", "::")
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]{2,45})\]|([A-Za-z0-9_.-]{1,253})):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[3]) > 65535:
        raise UsageError(f"{address!r} is not an address; write HOST:PORT, such as hpc.example.org:6464")
    return found[1] or found[2], int(found[3])


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def is_path(address: str) -> bool:
    """Whether it is the path of a Unix socket. Only local settings can name one."""
    return address.startswith("/")


def is_on_ndn(address: str) -> bool:
    return address.startswith(ON_NDN) and "/" in address


def plain_address(typed: str) -> str:
    """A socket's path or HOST:PORT, which may be written as NDN's tools write it."""
    address = re.sub(r"\A(unix|tcp[46]?)://", "", typed.strip(), flags=re.IGNORECASE)
    if not is_path(address):
        split_address(address)
    return address


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
