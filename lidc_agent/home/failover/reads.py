"""Answers an owner in place of a home that is out of touch: from a runner, or from the standby's copy."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.failover.standby import Standby
from lidc_agent.home.job import JobRecord
from lidc_agent.host.clock import monotonic
from lidc_agent.host.recent import Recent
from lidc_agent.host.tasks import Tasks, concurrently
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LogPage, LogPosition, Status
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.recovery import SEEK, Seek
from lidc_agent.protocol.request import job_id
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import Moved

ASKED_AT_ONCE, SEARCHES_PER_ORG = 32, 4
ANSWER_STANDS_S, REMEMBERED = 30.0, 4096


class Witness(Protocol):
    """What this agent's own runner knows of a user's job."""

    def holds(self, job: str, user: Principal) -> bool: ...

    def status(self, job: str, user: Principal) -> Status | None: ...

    async def log(self, position: LogPosition, user: Principal) -> LogPage: ...

    def outputs(self, job: str, user: Principal) -> Opened: ...


class FailoverReads:
    def __init__(
        self, node: Node, copies: Standby, witness: Witness, brief: Callable[[JobRecord], Status]
    ) -> None:
        self._node = node
        self._copies = copies
        self._witness = witness
        self._brief = brief
        self._tasks = Tasks()
        self._searching: dict[tuple[Principal, str], None] = {}
        self._runners: Recent[tuple[Principal, str], tuple[Principal | None, float]] = Recent(REMEMBERED)

    async def close(self) -> None:
        await self._tasks.close()

    async def status(self, job: str, asked: Asked[Any]) -> Status | None:
        """None if the home is to be asked. Raises Moved for another agent that knows more."""
        if (home := self._absent_home(job, asked.by)) is None:
            return None
        copy = self._copies.get(job)
        copy = copy if copy and copy.owner == asked.by else None
        if not (copy and copy.final) and await self.is_here(job, asked):
            return self._witness.status(job, asked.by)
        if home.usable:
            return None
        if copy:
            status = self._brief(copy)
            told = f"{status.reason[:2000] or 'waiting'}, by the copy at {self._node.me}, as its home is out of touch"
            return replace(status, reason=told, provisional=True)
        standby = Principal(asked.by.org, "agent", home.profile.standby or home.principal.name)
        if standby != self._node.me and self._node.view.is_usable(standby):
            await self._move_to(standby)
        return self._witness.status(job, asked.by)

    async def is_here(self, job: str, asked: Asked[Any]) -> bool:
        """Whether our own runner answers for the job now. Raises Moved if another does."""
        if (home := self._absent_home(job, asked.by)) is None:
            return False
        if self._witness.holds(job, asked.by):
            return True
        if not home.usable and (runner := await self._runner_of(job, asked)):
            await self._move_to(runner)
        return False

    def _absent_home(self, job: str, user: Principal) -> Cluster | None:
        home = self._node.view.home_of(job, user.org)
        absent = (
            home and home.principal != self._node.me and not (home.usable and home.liveness.state == "alive")
        )
        return home if absent else None

    async def _move_to(self, agent: Principal) -> None:
        await self._node.rpc.reach(agent)
        raise Moved(self._node.view.clusters[agent].identity.certs)

    async def _runner_of(self, job: str, asked: Asked[Any]) -> Principal | None:
        key = asked.by, job
        runner, at = self._runners.get(key, (None, -ANSWER_STANDS_S))
        if monotonic() - at >= ANSWER_STANDS_S:
            if (
                key not in self._searching
                and sum(u.org == asked.by.org for u, _ in self._searching) >= SEARCHES_PER_ORG
            ):
                raise Unreachable(f"{self._node.me} is busy looking for other jobs of {asked.by.org.name}")
            self._searching[key] = None
            self._tasks.start(self._search(key, Seek(job, asked.proof)), key)
            await self._tasks.join(key, HOLD_S)
            runner, _ = self._runners.get(key, (None, 0))
        return runner if runner and self._node.view.is_usable(runner) else None

    async def _search(self, key: tuple[Principal, str], seek: Seek) -> None:
        view, gate = self._node.view, asyncio.Semaphore(ASKED_AT_ONCE)

        async def ask(peer: Principal) -> Principal | None:
            with suppress(LidcError):
                async with gate:
                    held = await self._node.rpc.call(peer, SEEK, seek)
                if held.home and job_id(held.home, held.user_key, held.request_id) == seek.job:
                    return peer
            return None

        others = (c for peer, c in view.clusters.items() if c.usable and peer != view.me and c.profile.apps)
        nearest = sorted(others, key=lambda c: view.rtt_ms(c) or 1e9)
        try:
            async with concurrently(ask(cluster.principal) for cluster in nearest) as asking:
                found = None
                for answer in asyncio.as_completed(asking):
                    if found := await answer:
                        break
                self._runners[key] = found, monotonic()
        finally:
            del self._searching[key]
