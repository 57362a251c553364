"""The messages between a framework and its executor, and their encoding."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import msgpack

MAX_FRAME_BYTES = 2**28
_HEAD = struct.Struct("!BQI")
_PLAIN: tuple[Any, ...] = (int, float, str, bytes, list, dict)
_KINDS: tuple[Any, ...] = (tuple, set, frozenset)
_LONG = len(_KINDS)
# An item that is one byte on the wire can take 70 bytes in memory.
MAX_PLAIN_ITEMS = 2**23


class Kind(IntEnum):
    # To the executor. Its first frame is the pickled callable; the number says whether results may be pickled.
    SET_UP = 0
    TASK = 1
    # Like TASK, but the executor also reports when it starts.
    WATCHED_TASK = 2
    KILL = 3
    # From the executor. It sends HELLO first, and then READY, or FAILED if its set-up raised.
    HELLO = 4
    READY = 5
    RUNNING = 6
    FINISHED = 7
    FAILED = 8
    KILLED = 9


def frame(kind: Kind, number: int, body: bytes = b"") -> bytes:
    if len(body) > MAX_FRAME_BYTES:
        raise ValueError(
            f"it takes over {MAX_FRAME_BYTES // 2**20} MiB, which is the limit for a task or a result"
        )
    return _HEAD.pack(kind, number, len(body)) + body


class Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, content: bytes) -> Iterator[tuple[Kind, int, bytes]]:
        """Yield each frame that is now complete. Raises ValueError if the bytes are not a frame."""
        buffer = self._buffer
        buffer += content
        while len(buffer) >= _HEAD.size:
            kind, number, size = _HEAD.unpack_from(buffer)
            if size > MAX_FRAME_BYTES:
                raise ValueError("a frame is too large")
            if len(buffer) < (end := _HEAD.size + size):
                return
            body = bytes(buffer[_HEAD.size : end])
            del buffer[:end]
            yield Kind(kind), number, body


def pack_plain(value: object) -> bytes:
    """None, booleans, numbers, strings, bytes, lists, tuples, sets and dicts. Reading them runs no code."""
    packed: bytes = msgpack.packb(value, strict_types=True, default=_plainer, unicode_errors="surrogatepass")
    return packed


def unpack_plain(packed: bytes) -> Any:
    left = MAX_PLAIN_ITEMS

    def counted(items: Any) -> Any:
        nonlocal left
        if (left := left - len(items) - 1) < 0:
            raise ValueError(f"plain data may have {MAX_PLAIN_ITEMS:,} items")
        return items

    return msgpack.unpackb(
        packed,
        strict_map_key=False,
        list_hook=lambda items: _marked(counted(items)),
        object_hook=counted,
        max_array_len=MAX_PLAIN_ITEMS,
        max_map_len=MAX_PLAIN_ITEMS,
        unicode_errors="surrogatepass",
    )


def _plainer(value: Any) -> object:
    for code, kind in enumerate(_KINDS):
        if isinstance(value, kind):
            return [msgpack.ExtType(code, b""), *value]
    if isinstance(value, int) and value.bit_length() > 63:
        return [msgpack.ExtType(_LONG, b""), hex(value)]
    for kind in _PLAIN:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _marked(items: list[Any]) -> object:
    if not (items and isinstance(items[0], msgpack.ExtType)):
        return items
    code, rest = items[0].code, items[1:]
    return int(rest[0], 16) if code == _LONG else _KINDS[code](rest)
