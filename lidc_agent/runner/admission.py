"""Accepts or declines grants. Either answer is written down first, so a repeated grant gets the same one."""

import logging
from collections import Counter
from typing import NamedTuple

from lidc_agent.errors import LidcError, Unwritable, WriteInDoubt
from lidc_agent.host.audit import Audit
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import AttemptId, Decision, Decisions, Grant, Grants, Refusal
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.proofs import read_request_body
from lidc_agent.runner.attempt import Work
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.grant_check import GrantCheck
from lidc_agent.runner.store import AttemptStore
from lidc_agent.trust.keys import Untrusted

log = logging.getLogger(__name__)

# Each decline is a row in the database. This bounds the rows that an org whose jobs we do not accept can cause.
MAX_DECLINES_OF_OUTSIDERS = 1000


class _Verdict(NamedTuple):
    """A decision that has yet to be written down."""

    grant: Grant
    home: Principal
    outcome: Work | Refusal


class Admission:
    def __init__(
        self,
        attempts: AttemptStore,
        check: GrantCheck,
        reservations: Reservations,
        allocator: Allocator,
        disks: Disks,
        audit: Audit,
    ) -> None:
        self._attempts = attempts
        self._check = check
        self._reservations = reservations
        self._allocator = allocator
        self._disks = disks
        self._audit = audit
        self._declines_of_outsiders: Counter[Org] = Counter()
        # Attempts whose acceptance failed at the sync. A restart may still find them in the database and launch them.
        self._in_doubt: set[AttemptId] = set()

    async def grant(self, asked: Asked[Grants]) -> Decisions:
        grants = [read_request_body(wire, Grant) for wire in asked.body.grants]
        if len({grant.attempt for grant in grants}) < len(grants):
            raise Untrusted("one attempt is granted twice")
        self._allocator.catch_up()
        decisions: dict[AttemptId, Decision] = {}
        verdicts = []
        for grant, wire in zip(grants, asked.body.grants, strict=True):
            try:
                found = self._judge(grant, asked.by, Proof(wire, asked.signer.certs))
            except LidcError as error:
                found = Decision(error=str(error)[:1000])
            if isinstance(found, Decision):
                decisions[grant.attempt] = found
            else:
                verdicts.append(found)
        decisions |= self._commit(verdicts)
        return Decisions(tuple(decisions[grant.attempt] for grant in grants))

    def decline(self, home: Principal, key: AttemptId, refusal: Refusal) -> None:
        self._count_decline(home, key, refusal)
        self._attempts.decline(key, home, refusal)

    def _judge(self, grant: Grant, granter: Principal, proof: Proof) -> Decision | _Verdict:
        """Return a Decision if there is nothing to write. Room is claimed for a grant that is to be accepted."""
        home = self._check.home_of(grant, granter)
        if known := self._attempts.stored(home, grant.attempt):
            return Decision(known.refusal)
        self._check.check_epoch(grant, granter, home)
        if grant.instance not in (0, self._allocator.instance):
            # It was meant for a database that we have lost. It may have started, so it cannot be declined. The
            # home's next lease renewal finds it missing.
            return Decision()
        try:
            job = grant.part.gang if grant.part else grant.attempt.job
            if cause := self._attempts.bar_on(job, home):
                raise LidcError(cause)
            work = self._check.examine(grant, granter, home, proof)
        except LidcError as error:
            self._allocator.release_slot(granter, grant.reservation)
            refusal: Refusal | None = Refusal(str(error)[:1000])
        else:
            refusal = self._reservations.redeem(granter, work.room, grant)
        if refusal:
            self._count_decline(home, grant.attempt, refusal)
        return _Verdict(grant, home, refusal or work)

    def _commit(self, verdicts: list[_Verdict]) -> dict[AttemptId, Decision]:
        if not verdicts:
            return {}
        try:
            with self._attempts.transaction():
                for grant, home, outcome in verdicts:
                    if isinstance(outcome, Work):
                        self._attempts.accept(
                            grant.attempt, home, outcome, self._check.launches_at_once(outcome)
                        )
                    else:
                        self._attempts.decline(grant.attempt, home, outcome)
        except BaseException as error:
            for verdict in verdicts:
                self._allocator.release(verdict.grant.attempt, ran=False)
            if not isinstance(error, Unwritable):
                raise
            self._disks.failed("its database cannot be written")
            if isinstance(error, WriteInDoubt):
                self._in_doubt.update(grant.attempt for grant, _, work in verdicts if isinstance(work, Work))
            return {
                verdict.grant.attempt: self._decline_unwritten(verdict.grant, error) for verdict in verdicts
            }
        self._in_doubt.clear()
        for grant, _, work in verdicts:
            if isinstance(work, Work):
                log.info("accepted job %s of %s: %s, %s", grant.attempt.job, work.owner, work.app, work.size)
        return {
            grant.attempt: Decision(outcome if isinstance(outcome, Refusal) else None)
            for grant, _, outcome in verdicts
        }

    def _decline_unwritten(self, grant: Grant, error: Unwritable) -> Decision:
        """A decline promises that the grant will never start. We cannot write that down, so we void its slot."""
        if not grant.instance or grant.attempt in self._in_doubt:
            return Decision(error=str(error))
        self._allocator.void_slot(grant.reservation)
        return Decision(Refusal(str(error), busy=True))

    def _count_decline(self, home: Principal, key: AttemptId, refusal: Refusal) -> None:
        self._audit.refusal(home, f"job {key.job}: {refusal.reason}")
        if self._allocator.terms.limits(home.org) is None:
            self._declines_of_outsiders[home.org] += 1
            if self._declines_of_outsiders[home.org] > MAX_DECLINES_OF_OUTSIDERS:
                raise LidcError(refusal.reason)
