"""An event loop on a thread of its own, for programs and notebooks that block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from lidc_agent.errors import LidcError

T = TypeVar("T")


class LoopThread:
    """Runs coroutines on a background thread, and blocks the caller until they end."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lidc-client", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.closed:
            work.close()
            raise LidcError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def soon(self, callback: Callable[..., object], *arguments: object) -> None:
        if self.closed:
            raise LidcError("the client is closed")
        self._loop.call_soon_threadsafe(callback, *arguments)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
