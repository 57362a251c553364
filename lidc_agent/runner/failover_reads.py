"""Answers questions about a job whose home is lost: from its owner, from agents that seek it, and from a successor."""

import asyncio

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.lake.files import reader
from lidc_agent.net.name import generic
from lidc_agent.net.packet import parse_interest
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import jobs, recovery
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, LogPage, LogPosition, State, Status, stream_problem
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.placement import AttemptId, Ending
from lidc_agent.protocol.recovery import (
    ATTEMPTS_AT_ONCE,
    AttemptQuery,
    JobIdParts,
    ListedAttempt,
    ListedAttempts,
    Seek,
)
from lidc_agent.protocol.request import STATUS
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.rpc.proofs import open_proof
from lidc_agent.runner import log_files
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.grant_check import first_home
from lidc_agent.runner.store import AttemptStore
from lidc_agent.runner.workspace import source
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

_STATES: dict[str, State] = {"succeeded": "Completed", "failed": "Failed", "cancelled": "Cancelled"}


class RunnerReads:
    def __init__(
        self, rpc: Rpc, view: View, announcer: Announcer, host: Host, attempts: AttemptStore
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._announcer = announcer
        self._host = host
        self._attempts = attempts
        rpc.serve(recovery.SEEK, self._sought)
        rpc.serve(recovery.LIST_ATTEMPTS, self._list_attempts)
        rpc.serve(recovery.SHOW_GRANT, self._show_grant)

    def holds(self, job: str, user: Principal) -> bool:
        """Whether an attempt runs here, or its result waits here."""
        attempt = self._attempts.latest(job, user)
        if attempt is None or attempt.phase == "settled":
            return False
        return attempt.ending.outcome in ("succeeded", "failed") if attempt.ending else not attempt.stopping

    def status(self, job: str, user: Principal) -> Status | None:
        attempt = self._attempts.latest(job, user)
        if attempt is None:
            return None
        ending, me = attempt.ending, self._rpc.me
        unended: State = "Running" if attempt.started else "Pending"
        told = f"according to {me}, as its home {attempt.home} is out of touch"
        return Status(
            job,
            attempt.work.app,
            _STATES.get(ending.outcome, "Pending") if ending else unended,
            f"{ending.reason[:2000]}, {told}" if ending else told,
            str(me),
            ending.exit_code if ending else None,
            1,
            provisional=True,
        )

    async def log(self, position: LogPosition, user: Principal) -> LogPage:
        attempt = self._held(position.job, user)
        if position.ordinal:
            raise Unreachable(f"only its home knows a job's attempts, and {attempt.home} is out of touch")
        offset = position.offset if position.attempt == attempt.id.number else 0
        tail = await asyncio.to_thread(
            log_files.tail, attempt.workspace, position.file, offset, LOG_PAGE_BYTES
        )
        is_final = attempt.ending is not None and len(tail.content) < LOG_PAGE_BYTES
        cut = attempt.ending.streams_cut if attempt.ending else ""
        problem = stream_problem(tail.is_merged, cut)
        return LogPage(attempt.id.number, tail.content, is_final, 1, problem)

    def outputs(self, job: str, user: Principal) -> Opened:
        attempt = self._held(job, user)
        if not (attempt.ending and (listing := attempt.ending.outputs)):
            raise LidcError(f"job {job} has no results at {self._rpc.me}")
        read = reader(listing, source(attempt.workspace, "outputs"))
        return Opened(listing, self._rpc.transfers.offer(user, listing.size_bytes, read))

    def _held(self, job: str, user: Principal) -> Attempt:
        if not ((attempt := self._attempts.latest(job, user)) and self.holds(job, user)):
            raise LidcError(f"{self._rpc.me} no longer has job {job}")
        return attempt

    async def _sought(self, asked: Asked[Seek]) -> JobIdParts:
        job, user = asked.body.job, self._asker(asked.body, asked.by)
        if not self.holds(job, user):
            return JobIdParts()
        attempt = self._held(job, user)
        return JobIdParts(attempt.home, Identity.claimed(attempt.work.certs).key.der, attempt.work.request_id)

    def _asker(self, seek: Seek, agent: Principal) -> Principal:
        """The user on whose behalf the agent seeks the job. Her signed request must be recent, and for that job."""
        keyring, now, status = self._view.keyring, self._host.now(), STATUS + generic(seek.job)
        if parse_interest(seek.proof.interest).name[: len(status)] == status:
            user, interest, _ = open_proof(seek.proof, jobs.WATCH.request, STATUS, keyring, now)
        else:
            user, interest, named = open_proof(
                seek.proof, recovery.OPEN_OUTPUTS.request, call_prefix(agent), keyring, now
            )
            if named.job != seek.job:
                raise Untrusted("the user asked about another job")
        if not interest.signature or abs(now - (interest.signature.time_s or 0)) > 2 * WINDOW_S:
            raise Untrusted(f"the request is too old, or was not signed by {user.principal}")
        return user.principal

    async def _list_attempts(self, asked: Asked[AttemptQuery]) -> ListedAttempts:
        """List a lost home's attempts for its successor. From now on we refuse its grants, so none is missed."""
        query = asked.body
        self._announcer.learn(query.successions)
        if self._view.successions.granter(query.home) != asked.by:
            raise Untrusted(f"{asked.by} has not succeeded {query.home}")
        page = self._attempts.of_home(query.home, query.after, ATTEMPTS_AT_ONCE)
        listed = (
            ListedAttempt(attempt.id, _brief(attempt.ending) if attempt.phase == "settled" else None)
            for attempt in page
            if attempt.work
        )
        return ListedAttempts(tuple(listed), page[-1].id if len(page) == ATTEMPTS_AT_ONCE else None)

    async def _show_grant(self, asked: Asked[AttemptId]) -> Proof:
        attempt = self._attempts.stored(first_home(asked.body.job, asked.by, self._view), asked.body)
        if not (attempt and attempt.work and attempt.work.grant):
            raise LidcError(f"{self._rpc.me} holds no such attempt for {asked.by}")
        return attempt.work.grant


def _brief(ending: Ending | None) -> Ending:
    return Ending(ending.outcome, ending.reason[:300], ending.exit_code) if ending else Ending("lost", "")
