"""Makes a simulated process fail to create files and folders, as on a full disk."""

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
def creating_fails(process: Process, when: Callable[[], bool]) -> Iterator[None]:
    """The agent writes files with the standard library, so that is patched for as long as any disk is full."""
    if not _refusals:
        _guard(os, "mkdir", lambda path, *_, **__: not os.path.lexists(path))
        _guard(os, "link", lambda *_, **__: True)
        _guard(os, "open", lambda path, flags, *_, **__: bool(flags & os.O_CREAT))
        _guard(io, "open", lambda path, mode="r", *_, **__: "w" in mode and not isinstance(path, int))
    _refusals[process] = when
    try:
        yield
    finally:
        del _refusals[process]
        if not _refusals:
            _patches.close()


def _guard(module: object, name: str, creates: Callable[..., bool]) -> None:
    real = getattr(module, name)

    def guarded(*arguments: Any, **options: Any) -> Any:
        process = Process.current()
        if process in _refusals and creates(*arguments, **options) and _refusals[process]():
            raise OSError(ENOSPC, os.strerror(ENOSPC))
        return real(*arguments, **options)

    _patches.enter_context(patch.object(module, name, guarded))
