"""Chooses jobs by filters, and cancels many at once."""

import math
import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from lidc_agent.client.jobs import queries
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.protocol.jobs import (
    CANCEL_MANY,
    EVERY_JOB,
    FINAL,
    MAX_NAMED_AT_ONCE,
    STATES,
    CancelMany,
    JobFilter,
    State,
    Status,
)
from lidc_agent.protocol.request import LABEL_KEY, MAX_LABELS, MAX_NAME_CHARS


def read_states(given: Iterable[str]) -> tuple[State, ...]:
    """Each text may list several, in any case."""
    known = {state.lower(): state for state in STATES}
    words = [word for text in given for word in text.lower().replace(",", " ").split() or [""]]
    for word in words:
        if word not in known:
            raise UsageError(f"the state {word[:40]!r} is not one of {', '.join(STATES)}")
    return tuple(dict.fromkeys(known[word] for word in words))


async def build_filter(
    session: Session,
    states: Iterable[str] = (),
    app: str | None = None,
    name: str | None = None,
    labels: Sequence[str] = (),
    batch: str | None = None,
    since: float | None = None,
) -> JobFilter:
    """An empty text is refused, since an unset variable must not turn a filter into none."""
    for what, text in (("app", app), ("name", name), ("batch", batch)):
        if text is not None and not (text.strip() and text.isprintable() and len(text) <= MAX_NAME_CHARS):
            raise UsageError(f"the filter's {what} must have from 1 to {MAX_NAME_CHARS} printable characters")
    if len(labels) > MAX_LABELS:
        raise UsageError(f"a job has at most {MAX_LABELS} labels")
    for label in labels:
        if not (re.fullmatch(f"{LABEL_KEY}(=.{{0,{MAX_NAME_CHARS}}})?", label) and label.isprintable()):
            raise UsageError(f"{label[:100]!r} is not a label; write KEY=VALUE, or KEY for any value")
    if since is not None and not math.isfinite(since):
        raise UsageError("the filter's `since` is not a time")
    batch_id = await queries.resolve(session, batch) if batch else None
    return JobFilter(read_states(states), (app or "").strip(), name or "", tuple(labels), batch_id, since)


async def in_states(session: Session, wanted: JobFilter, states: Iterable[State]) -> list[Status]:
    """The jobs that pass the filter and are in one of these states, the newest last."""
    both = tuple(state for state in states if state in (wanted.states or STATES))
    return await queries.all_jobs(session, replace(wanted, states=both), with_files=False) if both else []


async def unfinished(session: Session, wanted: JobFilter) -> list[Status]:
    if wanted == EVERY_JOB:
        raise UsageError("name the jobs, or give a filter; the states Pending and Running mean all")
    return await in_states(session, wanted, (state for state in STATES if state not in FINAL))


async def cancel_all(session: Session, chosen: Sequence[Status], batch: str | None = None) -> list[Status]:
    """Return those that were cancelled, in the order given. `batch` is the one by which they were chosen."""
    # Waiting jobs go first, or they would start in the room of the running ones. The newest go first, or they would
    # fail for lack of the outputs of older ones.
    job_ids = [job.id for job in sorted(chosen, key=lambda job: job.state == "Pending")][::-1]
    cancelled: dict[str, Status] = {}
    for start in range(0, len(job_ids), MAX_NAMED_AT_ONCE):
        some = CancelMany(tuple(job_ids[start : start + MAX_NAMED_AT_ONCE]), batch)
        cancelled |= {job.id: job for job in (await session.call(CANCEL_MANY, some)).jobs}
    return [cancelled[job.id] for job in chosen if job.id in cancelled]
