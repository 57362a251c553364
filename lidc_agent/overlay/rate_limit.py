"""Limits how often one record may change, since each change costs every agent a write and a relay.

A change that is dropped makes the digests differ, so a sync in the next minute brings the newest version.
"""

import logging
from collections import Counter

from lidc_agent.errors import LidcError
from lidc_agent.overlay.records import Record
from lidc_agent.protocol.gossip import Absence, Capacity
from lidc_agent.protocol.identity import Principal

log = logging.getLogger(__name__)

MAX_NEWS_PER_MINUTE = 60
# Capacities and absences are not written down, and a busy cluster announces four a second.
MAX_FLEETING_NEWS_PER_MINUTE = 600


class RateLimit:
    def __init__(self, me: Principal) -> None:
        self._me = me
        self._minute = 0
        self._news: Counter[bytes] = Counter()
        self._spent: set[bytes] = set()

    def admits(self, wire: bytes, now: float) -> bool:
        if (minute := int(now // 60)) != self._minute:
            self._minute, self._news, self._spent = minute, Counter(), set()
        try:
            return not self._spent or Record(wire).key not in self._spent
        except LidcError:
            return False

    def count(self, record: Record) -> None:
        """Call this only for a record that was valid and new, so that a forgery uses up nobody's allowance."""
        if record.origin == self._me:
            return
        fleeting = isinstance(record.body, Capacity | Absence)
        most = MAX_FLEETING_NEWS_PER_MINUTE if fleeting else MAX_NEWS_PER_MINUTE
        self._news[record.key] += 1
        if self._news[record.key] == most:
            self._spent.add(record.key)
            log.warning(
                "%s has changed its %s %d times in a minute, which is the limit; further changes wait a minute",
                record.origin,
                record.body.KIND,
                most,
            )
