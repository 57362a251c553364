"""Reading what an executor sends back. Only a trusted org's bytes are unpickled."""

import builtins
import pickle
import re
from contextlib import suppress

import msgspec

from lidc_agent.executor.frames import unpack_plain

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def result_of(body: bytes, trusted: bool) -> object:
    if trusted:
        return pickle.loads(body)
    # msgpack allocates the length that an array claims, so skip through first to prove that the items are there.
    msgspec.msgpack.decode(body, type=msgspec.Raw)
    return unpack_plain(body)


def error_of(body: bytes, trusted: bool, cluster: str) -> Exception:
    """A built-in exception keeps its type. Another needs trust, and is otherwise a RuntimeError."""
    name, text, traceback, pickled = msgspec.convert(result_of(body, False), tuple[str, str, str, bytes])
    error = _unpickled(pickled) if trusted else None
    error = error or _built_in(name, printable(text)) or RuntimeError(printable(f"{name}: {text}"))
    error.add_note(f"On {cluster}:\n{printable(traceback)}")
    return error


def printable(text: str) -> str:
    """It may end up on a terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _unpickled(pickled: bytes) -> Exception | None:
    try:
        error = pickle.loads(pickled)
    except Exception:
        return None
    return error if isinstance(error, Exception) else None


def _built_in(name: str, text: str) -> Exception | None:
    """Rebuild a built-in exception, or the nearest base class whose constructor takes a message."""
    kind = getattr(builtins, name, None)
    for base in kind.__mro__ if isinstance(kind, type) else ():
        with suppress(TypeError):
            if issubclass(base, Exception):
                return base(text)
    return None
