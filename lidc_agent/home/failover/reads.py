"""Answers a user while the job's home is out of touch, from the job's runner or from the standby's copy."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from cachetools import TTLCache
from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.replicas import ReplicaStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, concurrently
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LogPage, LogPosition, OfJob, Status
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.recovery import OPEN_OUTPUTS, SEEK, Seek
from lidc_agent.protocol.request import job_id
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import Moved

ASKED_AT_ONCE, SEARCHES_PER_ORG = 32, 4
ANSWER_STANDS_S, REMEMBERED = 30.0, 4096

_UsersJob = tuple[Principal, str]


class LocalRunner(Protocol):
    """What this agent's own runner knows of a user's job."""

    def holds(self, job: str, user: Principal) -> bool: ...

    def status(self, job: str, user: Principal) -> Status | None: ...

    async def log(self, position: LogPosition, user: Principal) -> LogPage: ...

    def outputs(self, job: str, user: Principal) -> Opened: ...


class FailoverReads:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        replicas: ReplicaStore,
        runner: LocalRunner,
        brief: Callable[[JobRecord], Status],
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._replicas = replicas
        self._runner = runner
        self._brief = brief
        self._tasks = Tasks()
        self._searching: set[_UsersJob] = set()
        self._runners: TTLCache[_UsersJob, Principal | None] = TTLCache(
            REMEMBERED, ANSWER_STANDS_S, monotonic
        )
        rpc.serve(OPEN_OUTPUTS, self._outputs)

    async def close(self) -> None:
        await self._tasks.close()

    async def status(self, job: str, asked: Asked[Any]) -> Status | None:
        """None if the home is to be asked. Raises Moved for another agent that knows more."""
        if (home := self._absent_home(job, asked.by)) is None:
            return None
        copy = self._replicas.get(job)
        copy = copy if copy and copy.owner == asked.by else None
        if not (copy and copy.final) and await self._is_here(job, asked):
            return self._runner.status(job, asked.by)
        if home.usable:
            return None
        if copy:
            status = self._brief(copy)
            reason = f"{status.reason[:2000] or 'waiting'}, by the copy at {self._view.me}, as its home is out of touch"
            return replace(status, reason=reason, provisional=True)
        standby = Principal(asked.by.org, "agent", home.profile.standby or home.principal.name)
        if standby != self._view.me and self._view.is_usable(standby):
            await self._move_to(standby)
        return self._runner.status(job, asked.by)

    async def log(self, asked: Asked[LogPosition]) -> LogPage | None:
        """None if the home is to be asked."""
        return (
            await self._runner.log(asked.body, asked.by)
            if await self._is_here(asked.body.job, asked)
            else None
        )

    async def _outputs(self, asked: Asked[OfJob]) -> Opened:
        job = asked.body.job
        if not await self._is_here(job, asked):
            raise Unreachable(f"no runner answers for job {job} now; its results come from its home")
        return self._runner.outputs(job, asked.by)

    async def _is_here(self, job: str, asked: Asked[Any]) -> bool:
        """Whether our own runner answers for the job now. Raises Moved if another does."""
        if (home := self._absent_home(job, asked.by)) is None:
            return False
        if self._runner.holds(job, asked.by):
            return True
        if not home.usable and (runner := await self._runner_of(job, asked)):
            await self._move_to(runner)
        return False

    def _absent_home(self, job: str, user: Principal) -> Cluster | None:
        home = self._view.home_of(job, user.org)
        absent = (
            home and home.principal != self._view.me and not (home.usable and home.liveness.state == "alive")
        )
        return home if absent else None

    async def _move_to(self, agent: Principal) -> None:
        await self._rpc.reach(agent)
        raise Moved(self._view.clusters[agent].identity.certs)

    async def _runner_of(self, job: str, asked: Asked[Any]) -> Principal | None:
        key, org = (asked.by, job), asked.by.org
        if key not in self._runners:
            if (
                key not in self._searching
                and sum(user.org == org for user, _ in self._searching) >= SEARCHES_PER_ORG
            ):
                raise Unreachable(f"{self._view.me} is busy looking for other jobs of {org.name}")
            self._searching.add(key)
            self._tasks.start(self._search(key, Seek(job, asked.proof)), key)
            await self._tasks.join(key, HOLD_S)
        runner = self._runners.get(key)
        return runner if runner and self._view.is_usable(runner) else None

    async def _search(self, key: _UsersJob, seek: Seek) -> None:
        view, gate = self._view, asyncio.Semaphore(ASKED_AT_ONCE)

        async def ask(peer: Principal) -> Principal | None:
            with suppress(LidcError):
                async with gate:
                    held = await self._rpc.call(peer, SEEK, seek)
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
                self._runners[key] = found
        finally:
            self._searching.remove(key)
