"""A job's life at its home. Events go in and actions come out; nothing here does I/O.

A job has at most one current attempt, and only that attempt's news counts. A final state never changes.

    waiting   ─Granted──▶ granted ─Accepted─▶ accepted ─Started─▶ started
    accepted  ─Queued───▶ queued  ─Started─▶ started       in the runner's own queue, from which it may move
    granted   ─Declined─▶ waiting                  costs no retry: the runner promises not to start it
    unstarted ─Ended(withdrawn)─▶ waiting          likewise
    any phase ─Ended────▶ Completed or Failed      by the program's own outcome
    any phase ─Ended(lost), Silent─▶ waiting       while retries last, else Failed
    not final ─Cancelled─▶ Cancelled               and the runner is told until it acknowledges

The new record is written down before any of its actions is carried out.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from msgspec.structs import replace

from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import FINAL, Note, State
from lidc_agent.protocol.placement import AttemptId, Outcome
from lidc_agent.protocol.request import DEFAULT_RETRIES, Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import format_duration

MAX_HISTORY = 40
# A job that has been handed back this often stays in the queue that it is in, and loses its turn at home.
MAX_RETURNS = 3


class Size(Model, frozen=True):
    resources: Resources
    runtime_s: int | None

    def __str__(self) -> str:
        return str(self.resources) + (f", {format_duration(self.runtime_s)}" if self.runtime_s else "")


class Attempt(Model, frozen=True):
    id: AttemptId
    runner: Principal
    reservation: bytes
    size: Size
    phase: Literal["granted", "accepted", "queued", "started", "ended"] = "granted"


class Job(Model, frozen=True):
    id: str
    owner: Principal
    request: Request
    proof: Proof
    # Any one will do; the first is the most wanted.
    sizes: tuple[Size, ...]
    inputs: dict[str, tuple[bytes, ...]]
    submitted_at: float
    state: State = "Pending"
    reason: str = ""
    attempt: Attempt | None = None
    # Every grant has a number of its own; only those not declined or withdrawn count as attempts.
    grants: int = 0
    attempts: int = 0
    exit_code: int | None = None
    # Paths in the lake.
    result: str | None = None
    outputs: tuple[str, ...] = ()
    log: str | None = None
    to_stop: tuple[Attempt, ...] = ()
    history: tuple[Note, ...] = ()

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def waiting(self) -> bool:
        return self.attempt is None and not self.final

    @property
    def returns(self) -> int:
        """How often it has been declined or withdrawn."""
        return self.grants - self.attempts

    @property
    def queued(self) -> bool:
        return self.attempt is not None and self.attempt.phase == "queued" and not self.final

    @property
    def settled(self) -> bool:
        return self.final and not self.to_stop


@dataclass(frozen=True)
class Granted:
    runner: Principal
    reservation: bytes
    size: Size
    why: str


@dataclass(frozen=True)
class Accepted:
    number: int


@dataclass(frozen=True)
class Declined:
    number: int
    reason: str


@dataclass(frozen=True)
class Queued:
    number: int
    reason: str


@dataclass(frozen=True)
class Started:
    number: int


@dataclass(frozen=True)
class Ended:
    number: int
    outcome: Outcome
    reason: str
    exit_code: int | None = None
    result: str | None = None
    outputs: tuple[str, ...] = ()
    log: str | None = None


@dataclass(frozen=True)
class Silent:
    """The runner has been out of touch for too long. The attempt may still be running."""

    number: int
    reason: str


@dataclass(frozen=True)
class Cancelled:
    reason: str = "cancelled by its owner"


@dataclass(frozen=True)
class Stopped:
    number: int


Event = Granted | Accepted | Declined | Queued | Started | Ended | Silent | Cancelled | Stopped


class Action(Enum):
    PLACE = auto()
    SEND_GRANT = auto()
    SEND_STOP = auto()


def step(job: Job, event: Event, now: float) -> Job:
    """Return the job after the event: the very same object if the event is stale or repeated."""
    match event:
        case Granted(runner, reservation, size, why) if job.waiting:
            attempt = Attempt(AttemptId(job.id, job.grants + 1), runner, reservation, size)
            job = replace(job, attempt=attempt, grants=job.grants + 1, attempts=job.attempts + 1)
            told = f"granted to {runner}{f', for {size}' * (len(job.sizes) > 1)}: {why}"
            return _note(replace(job, reason=f"granted to {runner}"), now, told)
        case Cancelled(reason) if not job.final:
            job = replace(job, to_stop=(*job.to_stop, job.attempt)) if job.attempt else job
            return _finish(job, now, "Cancelled", reason)
        case Stopped(number) if any(attempt.id.number == number for attempt in job.to_stop):
            return replace(job, to_stop=tuple(a for a in job.to_stop if a.id.number != number))
        case Accepted() | Declined() | Queued() | Started() | Ended() | Silent():
            current = job.attempt
            if current and current.id.number == event.number and current.phase != "ended":
                return _step_attempt(job, current, event, now)
    return job


def actions(job: Job) -> list[Action]:
    """What the record calls for. It is the same after a restart, and each action is safe to repeat."""
    granting = not job.final and job.attempt is not None and job.attempt.phase == "granted"
    placing = job.waiting or (job.queued and job.returns < MAX_RETURNS)
    due = {Action.PLACE: placing, Action.SEND_GRANT: granting, Action.SEND_STOP: bool(job.to_stop)}
    return [action for action, wanted in due.items() if wanted]


def _step_attempt(job: Job, attempt: Attempt, event: Event, now: float) -> Job:
    runner = attempt.runner
    match event:
        case Ended(log=log) if job.final:
            return replace(job, attempt=replace(attempt, phase="ended"), log=log or job.log)
        case _ if job.final:
            return job
        case Accepted() if attempt.phase == "granted":
            return replace(job, attempt=replace(attempt, phase="accepted"), reason=f"starting on {runner}")
        case Declined(reason=reason) if attempt.phase == "granted":
            job = replace(job, attempt=None, attempts=job.attempts - 1)
            return _note(job, now, f"{runner} declined: {reason}")
        case Queued(reason=reason) if attempt.phase != "started":
            told = f"in the queue of {runner}: {reason}"
            if attempt.phase == "queued":
                return job if job.reason == told else replace(job, reason=told)
            return _note(replace(job, attempt=replace(attempt, phase="queued"), reason=told), now, told)
        case Ended(outcome="withdrawn", reason=reason) if attempt.phase != "started":
            job = replace(job, attempt=None, attempts=job.attempts - 1)
            return _note(job, now, f"{runner} handed it back unstarted: {reason}")
        case Started() if attempt.phase != "started":
            job = replace(job, attempt=replace(attempt, phase="started"), state="Running")
            return _note(replace(job, reason=f"running on {runner}"), now, f"started on {runner}")
        case Silent(reason=reason):
            return _lose(replace(job, to_stop=(*job.to_stop, attempt)), attempt, now, reason)
        case Ended(outcome="succeeded" | "failed"):
            job = replace(
                job, attempt=replace(attempt, phase="ended"), exit_code=event.exit_code, log=event.log
            )
            if event.outcome == "failed":
                return _finish(job, now, "Failed", event.reason)
            job = replace(job, result=event.result, outputs=event.outputs)
            return _finish(job, now, "Completed", f"completed on {runner}")
        case Ended(reason=reason, log=log):
            return _lose(replace(job, log=log or job.log), attempt, now, reason)
    return job


def _lose(job: Job, attempt: Attempt, now: float, reason: str) -> Job:
    retries = DEFAULT_RETRIES if job.request.retries is None else job.request.retries
    cause = f"{attempt.runner} failed: {reason}"
    if job.attempts > retries:
        job = replace(job, attempt=replace(attempt, phase="ended"))
        return _finish(job, now, "Failed", f"{cause}; no retries are left")
    return _note(replace(job, attempt=None, state="Pending"), now, f"{cause}; trying again")


def _finish(job: Job, now: float, state: State, reason: str) -> Job:
    return _note(replace(job, state=state, reason=reason[:4000]), now, reason)


def _note(job: Job, now: float, text: str) -> Job:
    history = (*job.history, Note(now, text[:1000]))
    return replace(job, history=history if len(history) <= MAX_HISTORY else history[:1] + history[2:])
