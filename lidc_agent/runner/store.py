"""The runner's durable record of each attempt that it was granted.

    (grant) ─▶ accepted ─▶ launched ─▶ ended ─▶ settled
    (grant, or a stop that came first) ─▶ settled, with a refusal

`launched` is written before the launch, so an attempt is never launched twice. A settled record stays,
so that a grant which comes again gets the same answer.
"""

from collections.abc import Iterator
from typing import Literal

from lidc_agent.host.storage import Database
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.protocol.placement import AttemptId, Ending, Moved, Refusal, Room
from lidc_agent.protocol.request import home_tag
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.sets import Part


class Work(Model, frozen=True):
    owner: Principal
    app: str
    digest: bytes
    outputs: tuple[str, ...]
    values: dict[str, tuple[str, ...]]
    # Permits, by the request's spelling of each parameter.
    inputs: dict[str, tuple[bytes, ...]]
    resources: Resources
    runtime_s: int | None
    # The owner's, by which a revocation is known to cover the attempt.
    certs: Chain = ()
    request_id: bytes = b""
    # As the home signed it, to show to that home's successor.
    grant: Proof | None = None
    part: Part | None = None
    framework: str = ""
    app_version: str = ""

    @property
    def room(self) -> Room:
        return Room(
            self.app.lower(), self.resources, self.runtime_s, user=self.owner.name, framework=self.framework
        )


class Attempt(Model, frozen=True):
    id: AttemptId
    # The one that took the job from its user, whoever grants its attempts now.
    home: Principal
    phase: Literal["accepted", "launched", "ended", "settled"]
    work: Work | None = None
    refusal: Refusal | None = None
    stopping: bool = False
    # Why this cluster stops it, if that is not its home's wish.
    cause: str = ""
    started: bool = False
    queued: str = ""
    ending: Ending | None = None
    staging: str = ""
    moved: Moved = Moved()


class AttemptStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, home: Principal, attempt: AttemptId) -> Attempt | None:
        body = self._database.value(
            "SELECT body FROM attempts WHERE job = ? AND home = ? AND attempt = ?",
            attempt.job,
            home.uid,
            attempt.number,
        )
        return decode(body, Attempt) if body else None

    def save(self, attempt: Attempt) -> None:
        self._database.execute(
            "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)",
            attempt.home.uid,
            attempt.id.job,
            attempt.id.number,
            attempt.phase == "settled",
            encode(attempt),
        )

    def unsettled(self) -> list[Attempt]:
        return [
            decode(body, Attempt)
            for (body,) in self._database.execute("SELECT body FROM attempts WHERE NOT settled")
        ]

    def of_home(self, home: Principal, after: AttemptId | None, limit: int) -> list[Attempt]:
        start = (after.job, after.number) if after else (f"{home_tag(home)}-", 0)
        rows = self._database.execute(
            "SELECT body FROM attempts WHERE job >= ?1 AND (job, attempt) > (?1, ?2) AND job < ?3 AND home = ?4 "
            "ORDER BY job, attempt LIMIT ?5",
            *(*start, f"{home_tag(home)}.", home.uid, limit),  # '.' is the character after '-'.
        )
        return [decode(body, Attempt) for (body,) in rows]

    def of_job(self, job: str) -> Iterator[Attempt]:
        """The newest first."""
        rows = self._database.execute("SELECT body FROM attempts WHERE job = ? ORDER BY attempt DESC", job)
        return (decode(body, Attempt) for (body,) in rows.fetchall())
