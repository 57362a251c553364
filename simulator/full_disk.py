"""Makes a simulated process fail to create files and folders, or stop halfway through a write, as on a full disk."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from errno import ENOSPC
from typing import Any
from unittest.mock import patch

from simulator.loop import Process

_refusals: dict[Process, Callable[[], bool]] = {}
_patches = ExitStack()


@contextmanager
def writing_fails(process: Process, when: Callable[[], bool]) -> Iterator[None]:
    """The agent writes files with the standard library, so that is patched for as long as any disk is full."""
    if not _refusals:
        _guard(os, "mkdir", lambda path, *_, **__: not os.path.lexists(path))
        _guard(os, "link", lambda *_, **__: True)
        _guard(os, "open", lambda path, flags, *_, **__: bool(flags & os.O_CREAT))
        for module in (io, builtins):
            _patches.enter_context(patch.object(module, "open", _filling(module.open)))
            _guard(module, "open", lambda path, mode="r", *_, **__: "w" in mode and not isinstance(path, int))
    _refusals[process] = when
    try:
        yield
    finally:
        del _refusals[process]
        if not _refusals:
            _patches.close()


def _is_refused() -> bool:
    process = Process.current()
    return process in _refusals and _refusals[process]()


def _full() -> OSError:
    return OSError(ENOSPC, os.strerror(ENOSPC))


def _guard(module: object, name: str, creates: Callable[..., bool]) -> None:
    real = getattr(module, name)

    def guarded(*arguments: Any, **options: Any) -> Any:
        if creates(*arguments, **options) and _is_refused():
            raise _full()
        return real(*arguments, **options)

    _patches.enter_context(patch.object(module, name, guarded))


class _FillingWriter(io.BufferedWriter):
    def write(self, content: Any) -> int:
        if _is_refused():
            super().write(content[: len(content) // 2])
            raise _full()
        return super().write(content)


def _filling(real_open: Callable[..., Any]) -> Callable[..., Any]:
    def opened(*arguments: Any, **options: Any) -> Any:
        file = real_open(*arguments, **options)
        return _FillingWriter(file.detach()) if isinstance(file, io.BufferedWriter) else file

    return opened
