"""A job's life at its home. Events go in and actions come out; nothing here does I/O.

A job has at most one current attempt, and only that attempt's news counts. A final state never changes.

    awaiting  ─Supplied─▶ waiting                  the jobs whose outputs it takes have completed
    waiting   ─Reused───▶ Completed                from the result cache
    waiting   ─Abandoned▶ Failed                   an input cannot be had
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

from msgspec.structs import replace

from lidc_agent.home.job import Attempt, Estimate, Job, Size
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note, State
from lidc_agent.protocol.placement import AttemptId, Outcome
from lidc_agent.protocol.request import DEFAULT_RETRIES

MAX_HISTORY = 40
# A job that has been handed back this often stays in the queue that it is in, and loses its turn at home.
MAX_RETURNS = 3


@dataclass(frozen=True)
class Granted:
    runner: Principal
    reservation: bytes
    size: Size
    why: str
    estimate: Estimate


@dataclass(frozen=True)
class Supplied:
    inputs: dict[str, tuple[bytes, ...]]


@dataclass(frozen=True)
class Abandoned:
    reason: str


@dataclass(frozen=True)
class Reused:
    maker: Principal
    source: str
    exit_code: int | None
    result: str | None
    outputs: tuple[str, ...]
    log: str | None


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


_News = Accepted | Declined | Queued | Started | Ended | Silent
Event = Supplied | Abandoned | Reused | Granted | _News | Cancelled | Stopped


class Action(Enum):
    PLACE = auto()
    SEND_GRANT = auto()
    SEND_STOP = auto()


def step(job: Job, event: Event, now: float) -> Job:
    """Return the job after the event: the very same object if the event is stale or repeated."""
    match event:
        case Supplied(inputs) if job.waiting and job.awaits:
            return _note(replace(job, inputs=inputs, awaits=()), now, "the outputs that it takes are ready")
        case Abandoned(reason) if job.waiting:
            return _finish(job, now, "Failed", reason)
        case Reused(maker, source, exit_code, result, outputs, log) if job.waiting:
            job = replace(job, made_by=maker, exit_code=exit_code, result=result, outputs=outputs, log=log)
            return _finish(job, now, "Completed", f"the cached result of {source}, which ran on {maker}")
        case Granted(runner, reservation, size, why, estimate) if job.waiting:
            attempt = Attempt(
                AttemptId(job.id, job.grants + 1), runner, reservation, size, "granted", estimate, now
            )
            job = replace(job, attempt=attempt, grants=job.grants + 1, attempts=job.attempts + 1)
            told = f"granted to {runner}{f', for {size}' * (len(job.sizes) > 1)}: {why}"
            told += f"; {estimate}" * (estimate.total_s >= 1)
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
    placing = (job.waiting and not job.awaits) or (job.queued and job.returns < MAX_RETURNS)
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
            job = replace(job, attempt=replace(attempt, phase="started", since=now), state="Running")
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
