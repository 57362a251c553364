"""What a runner tells of a job whose home is lost: to its owner, to an agent that looks for it, and to a successor."""

import asyncio

from lidc_agent.errors import LidcError
from lidc_agent.lake.files import reader
from lidc_agent.net.name import generic
from lidc_agent.net.packet import parse_interest
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import jobs, recovery
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LOG_PAGE_BYTES, LogPage, LogPosition, State, Status
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.placement import MAX_LOG_BYTES, AttemptId, Ending
from lidc_agent.protocol.recovery import (
    ATTEMPTS_AT_ONCE,
    AttemptQuery,
    JobIdParts,
    ListedAttempt,
    ListedAttempts,
    Seek,
)
from lidc_agent.protocol.request import STATUS
from lidc_agent.rpc.callee import Asked, open_proof
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.runner.admission import home_for
from lidc_agent.runner.driver import Execution
from lidc_agent.runner.store import Attempt, AttemptStore
from lidc_agent.runner.workspace import read_log, source
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

_STATES: dict[str, State] = {"succeeded": "Completed", "failed": "Failed", "cancelled": "Cancelled"}


class Witness:
    def __init__(self, node: Node, attempts: AttemptStore, execution: Execution) -> None:
        self._node = node
        self._attempts = attempts
        self._execution = execution
        node.rpc.serve(recovery.SEEK, self._sought)
        node.rpc.serve(recovery.LIST_ATTEMPTS, self._census)
        node.rpc.serve(recovery.SHOW_GRANT, self._show_grant)

    def holds(self, job: str, user: Principal) -> bool:
        """Whether an attempt runs here, or its result waits here."""
        attempt = self._latest(job, user)
        if attempt is None or attempt.phase == "settled":
            return False
        return attempt.ending.outcome in ("succeeded", "failed") if attempt.ending else not attempt.stopping

    def status(self, job: str, user: Principal) -> Status | None:
        if not ((attempt := self._latest(job, user)) and attempt.work):
            return None
        ending, me = attempt.ending, self._node.me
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
        offset = position.offset if position.attempt == attempt.id.number else 0
        size = max(0, min(LOG_PAGE_BYTES, MAX_LOG_BYTES - offset))
        content = await asyncio.to_thread(read_log, self._execution.workspace(attempt.id), offset, size)
        return LogPage(
            attempt.id.number, content, attempt.ending is not None and len(content) < LOG_PAGE_BYTES
        )

    def outputs(self, job: str, user: Principal) -> Opened:
        attempt = self._held(job, user)
        if not (attempt.ending and (listing := attempt.ending.outputs)):
            raise LidcError(f"job {job} has no results at {self._node.me}")
        read = reader(listing, source(self._execution.workspace(attempt.id), "outputs"))
        return Opened(listing, self._node.transfers.offer(user, listing.size_bytes, read))

    def _latest(self, job: str, user: Principal) -> Attempt | None:
        stored = next((a for a in self._attempts.of_job(job) if a.work and a.work.owner == user), None)
        return self._execution.live.get(stored.id, stored) if stored else None

    def _held(self, job: str, user: Principal) -> Attempt:
        if not ((attempt := self._latest(job, user)) and self.holds(job, user)):
            raise LidcError(f"{self._node.me} no longer has job {job}")
        return attempt

    async def _sought(self, asked: Asked[Seek]) -> JobIdParts:
        job, user = asked.body.job, self._asker(asked.body, asked.by)
        if not (self.holds(job, user) and (attempt := self._held(job, user)).work):
            return JobIdParts()
        return JobIdParts(attempt.home, Identity.claimed(attempt.work.certs).key.der, attempt.work.request_id)

    def _asker(self, seek: Seek, agent: Principal) -> Principal:
        """The user who has just asked about that job."""
        keyring, now, status = self._node.view.keyring, self._node.host.now(), STATUS + generic(seek.job)
        if parse_interest(seek.proof.interest).name[: len(status)] == status:
            user, interest, _ = open_proof(seek.proof, jobs.WATCH, STATUS, keyring, now)
        else:
            user, interest, named = open_proof(
                seek.proof, recovery.OPEN_OUTPUTS, call_prefix(agent), keyring, now
            )
            if named.job != seek.job:
                raise Untrusted("the user asked about another job")
        if not interest.signature or abs(now - (interest.signature.time_s or 0)) > 2 * WINDOW_S:
            raise Untrusted(f"the request is not a recent one of {user.principal}")
        return user.principal

    async def _census(self, asked: Asked[AttemptQuery]) -> ListedAttempts:
        """Once this is answered, no grant of an earlier epoch is taken, so the list stays whole."""
        census = asked.body
        self._node.learn(census.successions)
        if self._node.view.successions.granter(census.home) != asked.by:
            raise Untrusted(f"{asked.by} has not succeeded {census.home}")
        page = self._attempts.of_home(census.home, census.after, ATTEMPTS_AT_ONCE)
        counted = (
            ListedAttempt(attempt.id, _brief(attempt.ending) if attempt.phase == "settled" else None)
            for attempt in page
            if attempt.work
        )
        return ListedAttempts(tuple(counted), page[-1].id if len(page) == ATTEMPTS_AT_ONCE else None)

    async def _show_grant(self, asked: Asked[AttemptId]) -> Proof:
        attempt = self._attempts.get(home_for(asked.by, asked.body.job, self._node), asked.body)
        if not (attempt and attempt.work and attempt.work.grant):
            raise LidcError(f"{self._node.me} holds no such attempt for {asked.by}")
        return attempt.work.grant


def _brief(ending: Ending | None) -> Ending:
    return Ending(ending.outcome, ending.reason[:300], ending.exit_code) if ending else Ending("lost", "")
