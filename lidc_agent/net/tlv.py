"""NDN's type-length-value encoding, with every length checked against its container."""

from collections.abc import Iterator

from lidc_agent.errors import LidcError

_WIDTHS = {253: 2, 254: 4, 255: 8}


class BadPacket(LidcError):
    """Bytes that are not a well-formed NDN packet."""


class Truncated(BadPacket):
    """The bytes end inside an element."""


def element(kind: int, value: bytes) -> bytes:
    if kind < 253 and len(value) < 253:
        return bytes((kind, len(value))) + value
    return heading(kind, len(value)) + value


def heading(kind: int, length: int) -> bytes:
    return _number(kind) + _number(length)


def natural(value: int) -> bytes:
    return value.to_bytes(1 if value < 2**8 else 2 if value < 2**16 else 4 if value < 2**32 else 8)


def read_natural(value: bytes) -> int:
    if len(value) not in (1, 2, 4, 8):
        raise BadPacket("a number is not 1, 2, 4 or 8 bytes long")
    return int.from_bytes(value)


def header(wire: bytes, start: int, limit: int) -> tuple[int, int, int]:
    """Return an element's type and where its value starts and ends. The end may lie past `limit`."""
    if start + 2 <= limit and wire[start] < 253 and wire[start + 1] < 253:
        return wire[start], start + 2, start + 2 + wire[start + 1]
    kind, at = _read_number(wire, start, limit)
    length, at = _read_number(wire, at, limit)
    return kind, at, at + length


def elements(wire: bytes, start: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (type, element start, value start, end) for each element in the range."""
    while start < limit:
        kind, value, end = header(wire, start, limit)
        if end > limit:
            raise Truncated("an element overruns its container")
        yield kind, start, value, end
        start = end


def fields(wire: bytes) -> dict[int, bytes]:
    found, start, limit = {}, 0, len(wire)
    while start < limit:  # As `elements`, which would take twice as long.
        kind, value, start = header(wire, start, limit)
        found[kind] = wire[value:start]
    if start > limit:
        raise Truncated("an element overruns its container")
    return found


def _number(value: int) -> bytes:
    if value < 253:
        return bytes((value,))
    return b"\xfd" + value.to_bytes(2) if value < 2**16 else b"\xfe" + value.to_bytes(4)


def _read_number(wire: bytes, at: int, limit: int) -> tuple[int, int]:
    if at >= limit:
        raise Truncated("an element is cut short")
    if wire[at] < 253:
        return wire[at], at + 1
    end = at + 1 + _WIDTHS[wire[at]]
    if end > limit:
        raise Truncated("an element is cut short")
    return int.from_bytes(wire[at + 1 : end]), end
