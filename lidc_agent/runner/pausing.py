"""`lidc pause`: the cluster starts no job for a while, and stays in the overlay."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from lidc_agent.errors import UsageError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.signal import Signal
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import control
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.control import Pause, PauseState
from lidc_agent.protocol.partitions import Closure
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.store import AttemptStore, PauseStore
from lidc_agent.units import format_moment


class Pausing:
    def __init__(self, rpc: Rpc, store: PauseStore, attempts: AttemptStore, audit: Audit, host: Host) -> None:
        self.changed: Signal[None] = Signal()
        self._me = rpc.me
        self._store = store
        self._attempts = attempts
        self._audit = audit
        self._now: Callable[[], float] = host.now
        self._pause = store.read()
        rpc.serve(control.PAUSE, self._asked_to_pause)
        rpc.serve(control.RESUME, self._asked_to_resume)
        rpc.serve(control.WATCH_PAUSE, self._watch)

    @property
    def closure(self) -> Closure | None:
        """The pause as partners see it."""
        pause = self._current()
        if pause is None:
            return None
        state = "paused by its admin" + (f" ({pause.reason})" if pause.reason else "")
        return Closure(state, pause.starts_at or 0, pause.ends_at)

    def state(self) -> PauseState:
        pause = self._current()
        unended = sum(attempt.ending is None for attempt in self._attempts.live.values())
        return PauseState(pause, pause is not None and (pause.starts_at or 0) <= self._now(), unended)

    def pause(self, pause: Pause, by: str) -> PauseState:
        """It replaces any earlier pause."""
        now = int(self._now())
        pause = replace(pause, starts_at=max(pause.starts_at or now, now))
        assert pause.starts_at is not None
        if pause.ends_at is not None and pause.ends_at <= pause.starts_at:
            raise UsageError(f"the pause would end at {format_moment(pause.ends_at)}, before it has begun")
        until = f" until {format_moment(pause.ends_at)}" if pause.ends_at else ""
        reason = f": {pause.reason}" if pause.reason else ""
        self._set(pause, "paused", f"from {format_moment(pause.starts_at)}{until}, by {by}{reason}")
        return self.state()

    def resume(self, by: str) -> PauseState:
        """Returns the state before."""
        before = self.state()
        if before.pause:
            self._set(None, "resumed", f"by {by}")
        return before

    def end_if_over(self) -> None:
        if self._pause and not self._current():
            self._set(None, "resumed", "at the time that was set")

    def _current(self) -> Pause | None:
        pause = self._pause
        return pause if pause and (pause.ends_at is None or self._now() < pause.ends_at) else None

    def _set(self, pause: Pause | None, event: str, detail: str) -> None:
        with self._attempts.transaction():
            self._store.write(pause)
            self._audit.record(event, self._me, detail)
        self._pause = pause
        self.changed.emit(None)

    async def _asked_to_pause(self, asked: Asked[Pause]) -> PauseState:
        return self.pause(asked.body, "the admin")

    async def _asked_to_resume(self, asked: Asked[Nothing]) -> PauseState:
        return self.resume("the admin")

    async def _watch(self, asked: Asked[Nothing]) -> PauseState:
        until = monotonic() + HOLD_S / 2
        while (
            (state := self.state()).pause and (state.attempts or not state.has_begun) and monotonic() < until
        ):
            await asyncio.sleep(0.1)
        return state
