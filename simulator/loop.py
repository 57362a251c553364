"""An event loop whose clock jumps to the next timer instead of waiting for it, and whose processes can be paused."""

import asyncio
import math
import selectors
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Stalled(Exception):
    """Everything waits, and no timer is set: in real time this would hang."""


class Spinning(Exception):
    """Work goes on and on while no time passes: in real time this would take a whole processor."""


class Crash(asyncio.CancelledError):
    """Ends whatever its process was doing, in the middle."""


class Process:
    """Owns all that is scheduled from its `context`. While it is paused, none of that runs, and time passes."""

    def __init__(self) -> None:
        self.context = Context()
        self.context.run(_PROCESS.set, self)
        self.held: list[Callable[[], object]] | None = None

    @staticmethod
    def current() -> "Process | None":
        return _PROCESS.get(None)

    def pause(self) -> None:
        self.held = self.held or []

    def resume(self) -> None:
        held, self.held = self.held or [], None
        for schedule in held:
            schedule()


_PROCESS: ContextVar[Process] = ContextVar("process")


class _Gate:
    __slots__ = ("callback", "handle", "process")
    handle: asyncio.Handle

    def __init__(self, process: Process, callback: Callable[..., object]) -> None:
        self.process, self.callback = process, callback

    def __call__(self, *args: object) -> None:
        if self.process.held is not None:
            again = asyncio.get_running_loop().call_soon
            self.process.held.append(partial(again, self, *args, context=copy_context()))
        elif not self.handle.cancelled():
            del self.handle
            with suppress(Crash):
                self.callback(*args)


class _Jumping(selectors.SelectSelector):
    now = 0.0
    turns_at_this_instant = 0
    most_turns_at_an_instant = math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Stalled
        self.turns_at_this_instant = 0 if timeout else self.turns_at_this_instant + 1
        if self.turns_at_this_instant > self.most_turns_at_an_instant:
            self.turns_at_this_instant = 0
            raise Spinning(f"at {self.now:.3f} s")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumping = _Jumping()
        super().__init__(self._jumping)

    def take_for_spinning(self, turns_at_an_instant: int) -> None:
        self._jumping.most_turns_at_an_instant = turns_at_an_instant

    def time(self) -> float:
        return self._jumping.now

    def call_soon(
        self, callback: Callable[[*Arguments], object], *args: *Arguments, context: Context | None = None
    ) -> Any:
        return _schedule(super().call_soon, callback, args, context)

    def call_at(
        self,
        when: float,
        callback: Callable[[*Arguments], object],
        *args: *Arguments,
        context: Context | None = None,
    ) -> Any:
        return _schedule(partial(super().call_at, when), callback, args, context)

    def run_in_executor(
        self, executor: Any, func: Callable[[*Arguments], T], *args: *Arguments
    ) -> asyncio.Future[T]:
        """A thread would make the order of events a matter of chance, so its work runs at the next turn."""
        future: asyncio.Future[T] = self.create_future()

        def run() -> None:
            if not future.cancelled():
                try:
                    future.set_result(func(*args))
                except Crash:
                    future.cancel()
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(run)
        return future


def _schedule(
    schedule: Callable[..., asyncio.Handle],
    callback: Callable[..., object],
    args: tuple[Any, ...],
    context: Context | None,
) -> asyncio.Handle:
    if (process := _PROCESS.get(None) if context is None else context.get(_PROCESS)) is None:
        return schedule(callback, *args, context=context)
    gate = _Gate(process, callback)
    gate.handle = schedule(gate, *args, context=context)
    return gate.handle
