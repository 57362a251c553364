"""The admin's view of the attempts on this cluster, for every org, and her means to end them."""

import asyncio
from itertools import islice

from msgspec.structs import replace

from lidc_agent.backends.interface import Backend, Located
from lidc_agent.errors import UsageError
from lidc_agent.host.audit import Audit
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import control
from lidc_agent.protocol.control import AttemptHere, AttemptsHere, CancelHere, HereFilter, HerePage
from lidc_agent.protocol.jobs import State
from lidc_agent.protocol.request import check_id_prefix, has_prefix
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.attempt import Attempt, final_state
from lidc_agent.runner.events import Stop
from lidc_agent.runner.store import AttemptStore

# One call reads this many records at most, so that a search through millions never stalls the agent.
READ_AT_ONCE = 2000


class Oversight:
    def __init__(self, rpc: Rpc, attempts: AttemptStore, backend: Backend, audit: Audit) -> None:
        self._attempts = attempts
        self._backend = backend
        self._audit = audit
        rpc.serve(control.HERE, self._list)
        rpc.serve(control.CANCEL_HERE, self._cancel)

    async def page(self, page: HerePage) -> AttemptsHere:
        """A page may be empty and yet have a `next`."""
        wanted = page.wanted
        bare = replace(wanted, backend_id=_without_kind(wanted.backend_id))
        read, older = self._attempts.accepted(bare, page.before, READ_AT_ONCE)
        rows = await self._rows([attempt for _, attempt in read])
        passing = ((number, row) for (number, _), row in zip(read, rows, strict=True) if _passes(row, wanted))
        found = list(islice(passing, page.limit))
        last = found[-1][0] if len(found) == page.limit else older
        return AttemptsHere(tuple(row for _, row in found), last)

    async def cancel(self, order: CancelHere, by: str) -> AttemptsHere:
        """End the attempts that pass the filter, and keep their jobs from coming back. Returns those."""
        if order.wanted == HereFilter():
            raise UsageError("name the jobs, or give a filter; `--state Running --state Pending` means all")
        for begun in order.wanted.jobs:
            check_id_prefix(begun)
        unended = list(filter(_is_unended, self._attempts.live.values()))
        rows = await self._rows(unended)
        chosen = {
            attempt.id: row
            for attempt, row in zip(unended, rows, strict=True)
            # It may have ended while the backend was asked.
            if _passes(row, order.wanted) and _is_unended(self._attempts.live.get(attempt.id))
        }
        for begun in order.wanted.jobs:
            if len(named := {row.id for row in rows if has_prefix(row.id, begun)}) > 1:
                raise UsageError(f"{len(named)} jobs here begin with {begun[:40]!r}; give more of the id")
        cause = "its admin cancelled the job" + (f": {order.reason}" if order.reason else "")
        with self._attempts.transaction():
            for key, row in chosen.items():
                self._attempts.apply(key, Stop(cause, bars_job=True))
                detail = f"job {row.id}, by {by}" + (f": {order.reason}" if order.reason else "")
                self._audit.record("cancelled", f"{row.user}@{row.org}", detail)
        return AttemptsHere(tuple(chosen.values()))

    async def _rows(self, attempts: list[Attempt]) -> list[AttemptHere]:
        launched = [attempt.workspace for attempt in attempts if attempt.phase == "launched"]
        located = await asyncio.to_thread(lambda: {space: self._backend.locate(space) for space in launched})
        return [_row(attempt, located.get(attempt.workspace, Located())) for attempt in attempts]

    async def _list(self, asked: Asked[HerePage]) -> AttemptsHere:
        return await self.page(asked.body)

    async def _cancel(self, asked: Asked[CancelHere]) -> AttemptsHere:
        return await self.cancel(asked.body, "the admin")


def _is_unended(attempt: Attempt | None) -> bool:
    return attempt is not None and not (attempt.exit or attempt.ending)


def _row(attempt: Attempt, located: Located) -> AttemptHere:
    work, ending = attempt.work, attempt.ending
    started_at = located.started_at
    state: State
    if ending:
        state, reason = final_state(ending), ending.reason
        started_at = ending.ended_at - ending.ran_s if ending.ended_at and ending.ran_s else None
    elif attempt.started:
        state, reason = "Running", "being stopped" if attempt.stopping else ""
    else:
        fetching = attempt.staging and f"fetching inputs: {attempt.staging}"
        state, reason = "Pending", attempt.queued or fetching or "starting"
    return AttemptHere(
        attempt.id.job,
        attempt.id.number,
        work.owner.org.name,
        work.owner.name,
        work.app,
        state,
        reason,
        work.resources,
        work.nodes,
        work.runtime_s,
        work.accepted_at,
        started_at,
        ending.ended_at if ending else None,
        located.backend_id or attempt.backend_id or None,
    )


def _passes(row: AttemptHere, wanted: HereFilter) -> bool:
    backend_id = row.backend_id or ""
    return (
        (not wanted.jobs or any(has_prefix(row.id, begun) for begun in wanted.jobs))
        and (not wanted.states or row.state in wanted.states)
        and wanted.app.lower() in ("", row.app.lower())
        and wanted.org.lower() in ("", row.org.lower())
        and wanted.user.lower() in ("", row.user.lower(), f"{row.user}@{row.org}".lower())
        # A Kubernetes Job's name is its pod's, without the last part.
        and _without_kind(wanted.backend_id) in ("", backend_id, backend_id.rpartition("-")[0])
        and (wanted.since is None or (row.accepted_at or 0) >= wanted.since)
    )


def _without_kind(backend_id: str) -> str:
    """kubectl prints `pod/NAME`, and sacct `4711.batch`. A bare `pod/` is kept, since "" would mean every job."""
    return backend_id.strip().rpartition("/")[2].partition(".")[0] or backend_id
