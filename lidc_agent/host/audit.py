"""The audit log: every accept, refusal and grant, and every change of trust."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from lidc_agent.errors import Unwritable
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database

# Anyone can cause refusals, so their entries are limited. Equal refusals within an hour share an entry, they are
# written once a second, and the oldest are deleted.
MAX_REFUSALS, MAX_NEW_REFUSALS, SHARING_S = 100_000, 1000, 3600

_REMOVED_AT_ONCE = 500


class Entry(NamedTuple):
    at: float
    event: str
    subject: str
    detail: str
    times: int


class Audit:
    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host
        self.now = host.now
        self._refusals: Counter[tuple[str, str]] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def record(self, event: str, subject: object, detail: str = "") -> None:
        """Joins the caller's transaction, so that a decision and its entry are one write."""
        self._database.execute(
            "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, 1)",
            self._host.now(),
            event,
            str(subject),
            detail[:2000],
        )

    def record_change(self, event: str, subject: object, detail: str = "") -> bool:
        """For a state that is seen again at each start: recorded only if it differs from the last time."""
        changed = self.latest(event).get(str(subject)) != detail[:2000]
        if changed:
            self.record(event, subject, detail)
        return changed

    def latest(self, event: str) -> dict[str, str]:
        """The detail of the latest such event, for each subject."""
        return dict(
            self._database.execute("SELECT subject, detail FROM audit WHERE event = ? ORDER BY number", event)
        )

    def refusal(self, subject: object, detail: str) -> None:
        key = str(subject), detail[:1000]
        full = key not in self._refusals and len(self._refusals) >= MAX_NEW_REFUSALS
        self._refusals[("several", "too many refusals to list") if full else key] += 1
        self._timer = self._timer or asyncio.get_running_loop().call_later(1, self.flush)

    def flush(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        refusals, self._refusals = self._refusals, Counter()
        now = self._host.now()
        execute = self._database.execute
        with suppress(Unwritable), self._database.transaction():
            for (subject, detail), times in refusals.items():
                same = "event = 'refused' AND subject = ? AND at > ? AND detail = ?"
                if not execute(
                    f"UPDATE audit SET times = times + ? WHERE {same}",
                    times,
                    subject,
                    now - SHARING_S,
                    detail,
                ).rowcount:
                    execute(
                        "INSERT INTO audit VALUES (NULL, ?, 'refused', ?, ?, ?)", now, subject, detail, times
                    )
                    self._database.set_counter("refusals", self._database.counter("refusals") + 1)
            if (over := self._database.counter("refusals") - MAX_REFUSALS) > 0:
                oldest = "SELECT number FROM audit WHERE event = 'refused' ORDER BY number LIMIT ?"
                execute(f"DELETE FROM audit WHERE number IN ({oldest})", over)
                self._database.set_counter("refusals", MAX_REFUSALS)

    def remove_job_entries(self, before: float) -> Iterator[None]:
        """Remove the old entries of which each job has its own. Yields after each small step."""
        oldest = "SELECT number FROM audit WHERE event = ? ORDER BY number LIMIT ?"
        statement = f"DELETE FROM audit WHERE number IN ({oldest}) AND at < ?"
        for event in ("accepted", "granted"):
            while self._database.execute(statement, event, _REMOVED_AT_ONCE, before).rowcount:
                yield

    def entries(self, since: float = 0) -> Iterator[Entry]:
        rows = self._database.execute(
            "SELECT at, event, subject, detail, times FROM audit WHERE at >= ? ORDER BY number", since
        )
        return map(Entry._make, rows)
