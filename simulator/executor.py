"""An executor whose tasks are numbers: each takes that many seconds of virtual time, and is its own result."""

import asyncio
import pickle
from collections import deque
from collections.abc import Callable

from lidc_agent.executor.frames import Frames, Kind, frame, pack_plain
from lidc_agent.host.signal import Signal


class SimChannel:
    is_clogged = False

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.output = bytearray(frame(Kind.HELLO, 0))
        self.closed = False
        self.output_changed: Signal[None] = Signal()
        self._on_exit = on_exit
        self._frames = Frames()
        self._tasks: deque[tuple[int, float]] = deque()

    def write(self, content: bytes, end: bool) -> None:
        for kind, number, body in self._frames.feed(content):
            if kind == Kind.SET_UP:
                self._say(frame(Kind.READY, 0))
            else:
                self._tasks.append((number, pickle.loads(body)))
                if len(self._tasks) == 1:
                    self._begin()
        if end:
            self._on_exit()

    def take(self, most_bytes: int) -> bytes:
        piece = bytes(self.output[:most_bytes])
        del self.output[:most_bytes]
        return piece

    def close(self) -> None:
        self.closed = True
        self.output_changed.emit(None)

    def _begin(self) -> None:
        if self._tasks and not self.closed:
            asyncio.get_running_loop().call_later(self._tasks[0][1], self._finish)

    def _finish(self) -> None:
        number, seconds = self._tasks.popleft()
        self._say(frame(Kind.FINISHED, number, pack_plain(seconds)))
        self._begin()

    def _say(self, content: bytes) -> None:
        if not self.closed:
            self.output += content
            self.output_changed.emit(None)
