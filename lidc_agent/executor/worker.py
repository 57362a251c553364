"""The executor: runs its tasks one after another, and exits when its framework closes the stream."""

import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from .frames import Frames, Kind, frame, pack_plain
from .spool import SOCKET, Spool

# If a killed task has not ended after this long, the whole executor exits.
KILL_S = 5.0


class Killed(BaseException):
    pass


def connect(folder: str) -> tuple[Callable[[bytes], None], Callable[[], bytes]]:
    """Return a function that sends bytes to the agent, and one that waits for bytes from it."""
    descriptor, link = os.open(folder, os.O_RDONLY), socket.socket(socket.AF_UNIX)
    if not link.connect_ex(f"/proc/self/fd/{descriptor}/{SOCKET}"):
        return link.sendall, lambda: link.recv(2**16)
    spool = Spool(descriptor, sends="out", receives="in")

    def receive() -> bytes:
        while (content := spool.receive()) is None:
            time.sleep(spool.pause_s)
        return content

    return spool.send, receive


class Worker:
    def __init__(self, send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
        self._send, self._receive = send, receive
        self._tasks: queue.SimpleQueue[tuple[Kind, int, bytes]] = queue.SimpleQueue()
        self._killed: set[int] = set()
        self._running = -1
        self._pickles = False

    def run(self) -> None:
        signal.signal(signal.SIGUSR1, self._interrupt)
        self._send(frame(Kind.HELLO, 0))
        threading.Thread(target=self._listen, daemon=True).start()
        _, pickles, body = self._tasks.get()
        self._pickles = bool(pickles)
        try:
            executor = cloudpickle.loads(body)
        except Exception as error:
            self._send(frame(Kind.FAILED, 0, self._failure(error)))
            return
        self._send(frame(Kind.READY, 0))
        while True:
            kind, number, body = self._tasks.get()
            if kind == Kind.WATCHED_TASK and number not in self._killed:
                self._send(frame(Kind.RUNNING, number))
            self._send(self._outcome(executor, number, body))

    def _outcome(self, executor: Callable[[Any], object], number: int, body: bytes) -> bytes:
        try:
            try:
                self._running = number
                self._interrupt()
                result = executor(cloudpickle.loads(body))
            finally:
                self._running = -1
            return frame(Kind.FINISHED, number, self._packed(result))
        except Killed:
            self._running = -1
            return frame(Kind.KILLED, number)
        except BaseException as error:
            return frame(Kind.FAILED, number, self._failure(error))

    def _packed(self, result: object) -> bytes:
        try:
            return bytes(cloudpickle.dumps(result)) if self._pickles else pack_plain(result)
        except TypeError as error:
            hint = "" if self._pickles else "; to take any object from this cluster's org, name it in `trust`"
            raise TypeError(f"the result cannot be returned: {error}{hint}") from None

    def _failure(self, error: BaseException) -> bytes:
        pickled = b""
        if self._pickles:
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
        told = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        return pack_plain([type(error).__name__, str(error)[:10_000], told[-20_000:], pickled])

    def _interrupt(self, *_: object) -> None:
        if self._running in self._killed:
            raise Killed

    def _listen(self) -> None:
        frames = Frames()
        with suppress(OSError):
            while content := self._receive():
                for kind, number, body in frames.feed(content):
                    if kind != Kind.KILL:
                        self._tasks.put((kind, number, body))
                        continue
                    self._killed.add(number)
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                    threading.Timer(KILL_S, self._insist, [number]).start()
        _exit(0)

    def _insist(self, number: int) -> None:
        if self._running == number:
            print("a task went on after it was killed", file=sys.stderr)
            _exit(1)


def _exit(status: int) -> None:
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def main() -> None:
    Worker(*connect(os.environ["TMPDIR"])).run()
