"""HOST:PORT addresses."""

import re

from lidc_agent.errors import UsageError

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
    """Of a login node's socket, which only a user's own settings can name."""
    return address.startswith("/")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
