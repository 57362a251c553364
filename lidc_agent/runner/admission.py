"""Accepts or declines a grant. Either answer is written down first, so a repeated grant gets the same one."""

import logging
from collections import Counter

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.host.audit import Audit
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import AttemptId, Decision, Grant, Refusal
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.grant_check import GrantCheck
from lidc_agent.runner.store import AttemptStore

log = logging.getLogger(__name__)

# Each decline is a row in the database. This bounds the rows that an org whose jobs we do not accept can cause.
MAX_DECLINES_OF_OUTSIDERS = 1000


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

    async def grant(self, asked: Asked[Grant]) -> Decision:
        grant, home = asked.body, self._check.home_of(asked)
        if known := self._attempts.stored(home, grant.attempt):
            return Decision(known.refusal)
        self._check.check_epoch(asked, home)
        if grant.instance not in (0, self._reservations.instance):
            # It was meant for a database that we have lost. It may have started, so it cannot be declined. The
            # home's next lease renewal finds it missing.
            return Decision()
        try:
            return self._decide(asked, home)
        except Unwritable as error:
            if not grant.instance:
                raise
            # A decline promises that the grant will never start. We cannot write that down, so we void its reservation.
            self._reservations.void(grant.reservation)
            self._disks.failed("its database cannot be written")
            return Decision(Refusal(str(error), busy=True))

    def decline(self, home: Principal, key: AttemptId, refusal: Refusal) -> Decision:
        self._audit.refusal(home, f"job {key.job}: {refusal.reason}")
        if self._allocator.terms.limits(home.org) is None:
            self._declines_of_outsiders[home.org] += 1
            if self._declines_of_outsiders[home.org] > MAX_DECLINES_OF_OUTSIDERS:
                raise LidcError(refusal.reason)
        self._attempts.decline(key, home, refusal)
        return Decision(refusal)

    def _decide(self, asked: Asked[Grant], home: Principal) -> Decision:
        grant, granter = asked.body, asked.by
        try:
            work = self._check.examine(asked, home)
        except LidcError as error:
            self._reservations.release(granter, grant.reservation)
            return self.decline(home, grant.attempt, Refusal(str(error)[:4000]))
        if refusal := self._reservations.redeem(granter, work.room, grant):
            return self.decline(home, grant.attempt, refusal)
        try:
            self._attempts.accept(grant.attempt, home, work)
        except BaseException:
            self._allocator.release(grant.attempt, ran=False)
            raise
        log.info("accepted job %s of %s: %s, %s", grant.attempt.job, work.owner, work.app, work.resources)
        return Decision()
