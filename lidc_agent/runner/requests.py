"""Handles what a home asks about its attempts: grant, stop, withdraw, renew leases, and read logs and outputs."""

import asyncio

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.lake.files import reader
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import Nothing, Ticket
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES
from lidc_agent.protocol.placement import (
    AttemptId,
    Collect,
    LeaseRenewal,
    LogBytes,
    LogGrowth,
    LogRange,
    Refusal,
    RenewedLeases,
)
from lidc_agent.protocol.request import home_tag
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner import log_files
from lidc_agent.runner.admission import Admission
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.events import Stop, Withdraw
from lidc_agent.runner.grant_check import first_home
from lidc_agent.runner.lease_watch import LeaseWatch
from lidc_agent.runner.log_watch import LogWatch
from lidc_agent.runner.store import AttemptStore
from lidc_agent.runner.workspace import source


class HomeRequests:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        attempts: AttemptStore,
        admission: Admission,
        logs: LogWatch,
        lease_watch: LeaseWatch,
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._attempts = attempts
        self._admission = admission
        self._logs = logs
        self._lease_watch = lease_watch
        rpc.serve(placement.AWAIT_LOG, self._await_log)
        rpc.serve(placement.GRANT, admission.grant)
        rpc.serve(placement.STOP, self._stop)
        rpc.serve(placement.WITHDRAW, self._withdraw)
        rpc.serve(placement.RENEW_LEASES, self._renew_leases)
        rpc.serve(placement.COLLECT, self._collect)
        rpc.serve(placement.TAIL, self._tail)

    async def _stop(self, asked: Asked[AttemptId]) -> Nothing:
        """If the write fails, the home gets the error and asks again."""
        key, home = asked.body, self._home_of(asked.body, asked.by)
        known = self._attempts.stored(home, key)
        if known is None:
            self._admission.decline(home, key, Refusal("it was stopped before its grant came"))
        elif known.phase != "settled":
            self._attempts.apply(key, Stop())
        return Nothing()

    async def _withdraw(self, asked: Asked[AttemptId]) -> Nothing:
        self._attempts.apply(self._live(asked.body, asked.by).id, Withdraw())
        return Nothing()

    async def _renew_leases(self, asked: Asked[LeaseRenewal]) -> RenewedLeases:
        def find(key: AttemptId) -> Attempt | None:
            home, attempt = self._home_of(key, asked.by), self._attempts.live.get(key)
            return attempt if attempt and attempt.home == home else None

        found = list(map(find, asked.body.attempts))
        self._lease_watch.renewed(attempt.id for attempt in found if attempt)
        return RenewedLeases(
            started=tuple(attempt.started if attempt else None for attempt in found),
            silent=tuple(attempt is not None and attempt.silent for attempt in found),
            queued=tuple(attempt is not None and bool(attempt.queued) for attempt in found),
        )

    async def _collect(self, asked: Asked[Collect]) -> Ticket:
        attempt, part = self._live(asked.body.attempt, asked.by), asked.body.part
        listing = attempt.ending.listing_of(part) if attempt.ending else None
        if listing is None:
            raise LidcError(f"the attempt has no {part} to collect")
        read = reader(listing, source(attempt.workspace, part))
        return self._rpc.transfers.offer(asked.by, listing.size_bytes, read)

    async def _tail(self, asked: Asked[LogRange]) -> LogBytes:
        workspace = self._live(asked.body.attempt, asked.by).workspace
        name, offset = asked.body.files[0], asked.body.offset
        return await asyncio.to_thread(log_files.tail, workspace, name, offset, LOG_PAGE_BYTES)

    async def _await_log(self, asked: Asked[LogRange]) -> LogGrowth:
        workspace = self._live(asked.body.attempt, asked.by).workspace
        return LogGrowth(await self._logs.grows(workspace, asked.body.files, asked.body.offset, asked.by.org))

    def _live(self, key: AttemptId, caller: Principal) -> Attempt:
        attempt = self._attempts.live.get(key)
        if attempt is None or self._view.successions.granter(attempt.home) != caller:
            raise LidcError(f"{self._rpc.me} holds no such attempt for {caller}")
        return attempt

    def _home_of(self, key: AttemptId, caller: Principal) -> Principal:
        """The caller may be a successor that we have not heard of yet. It must not be told that its attempt is gone."""
        home = first_home(key.job, caller, self._view)
        if not key.job.startswith(home_tag(home)):
            raise Unreachable(f"{self._rpc.me} has not heard that job {key.job} is one of {caller}")
        return home
