"""Submits failed and cancelled jobs again, in a new size if the user gives one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from lidc_agent.client.jobs import filters, queries, submission
from lidc_agent.client.jobs.request import check_memory_range
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.host.tasks import for_each
from lidc_agent.protocol.jobs import (
    EVERY_JOB,
    MAX_NAMED_AT_ONCE,
    MAX_SUBMITTED_AT_ONCE,
    PLAN_RETRIES,
    RETRIABLE,
    JobFilter,
    OfJobs,
    RetryPlan,
    State,
    Status,
)
from lidc_agent.protocol.request import SETTING_FIELDS, Alternative, Request, with_setting
from lidc_agent.protocol.versions import FEATURE_OF_FIELD

SIZE_KEYS = ("cpu", "mem", "max_mem", "disk", "gpu", "time", "nodes")


@dataclass
class Retried:
    # The new jobs. Each has the id of the one that it replaces.
    jobs: list[Status] = field(default_factory=list)
    # By the id of a job that was not retried: why.
    errors: dict[str, str] = field(default_factory=dict)


def read_size(given: Mapping[str, object]) -> dict[str, str]:
    """Pick out the settings of a new size, and check them before any job is touched."""
    size = {key: str(given[key]) for key in SIZE_KEYS if given.get(key) is not None}
    _resized(Request(""), size)
    return size


async def named(session: Session, texts: Iterable[str]) -> list[str]:
    """The ids of these jobs. A batch stands for those of its samples that have failed or were cancelled."""
    job_ids: list[str] = []
    for text in texts:
        found = await queries.status(session, await queries.resolve(session, text))
        job_ids += await matching(session, JobFilter(batch=found.id)) if found.samples else [found.id]
    return job_ids


async def matching(session: Session, wanted: JobFilter) -> list[str]:
    """The ids of the jobs that pass, and have not been retried yet.

    A job was probably cancelled on purpose, so it counts only if the filter names that state or a batch.
    """
    if wanted == EVERY_JOB:
        raise UsageError("name the jobs or their batch, or give a filter; the state Failed means all")
    if wanted.states and not set(wanted.states) & set(RETRIABLE):
        raise UsageError("only a job that is Failed or Cancelled can be retried")
    states: tuple[State, ...] = RETRIABLE if wanted.states or wanted.batch else ("Failed",)
    job_ids = [job.id for job in await filters.in_states(session, wanted, states) if not job.retried_as]
    plans = zip(job_ids, await _plans(session, job_ids), strict=True)
    return [job_id for job_id, plan in plans if plan.job == job_id and (plan.request or plan.is_blocked)]


async def retry(session: Session, job_ids: Sequence[str], size: Mapping[str, str]) -> Retried:
    """A job that reads the outputs of another is submitted in a later round, when that one's retry has its id."""
    new: dict[str, Status] = {}
    errors: dict[str, str] = {}

    async def submit(plan: RetryPlan) -> None:
        assert plan.request
        sample = plan.sample
        if sample:
            sample = replace(sample, columns={k: v for k, v in sample.columns.items() if k not in size})
        try:
            new[plan.job] = await submission.send(
                session, _resized(plan.request, size), sample, retry_of=plan.job
            )
        except Unreachable:
            raise
        except LidcError as error:
            errors[plan.job] = f"job {plan.job} was not retried: {error}"

    left = list(dict.fromkeys(job_ids))
    order: list[str] = []
    while left:
        plans = {plan.job: plan for plan in await _plans(session, left)}
        ready = [plan for plan in plans.values() if plan.request]
        left = [plan.job for plan in plans.values() if plan.is_blocked and ready]
        errors |= {
            plan.job: plan.problem
            for plan in plans.values()
            if plan.problem and not (plan.is_blocked and ready)
        }
        order += (plan.job for plan in ready)
        await for_each(ready, submit, MAX_SUBMITTED_AT_ONCE)
    return Retried([new[job_id] for job_id in order if job_id in new], errors)


async def _plans(session: Session, job_ids: Sequence[str]) -> list[RetryPlan]:
    plans: list[RetryPlan] = []
    while len(plans) < len(job_ids):
        some = tuple(job_ids[len(plans) : len(plans) + MAX_NAMED_AT_ONCE])
        plans += (await session.call(PLAN_RETRIES, OfJobs(some))).plans
    return plans


def _resized(request: Request, size: Mapping[str, str]) -> Request:
    """What is given holds for the request's other sizes too."""
    cleared = dict.fromkeys(SETTING_FIELDS.get(key, key) for key in size)
    of_others = {key: None for key in cleared if key in Alternative.__struct_fields__}
    others = dict.fromkeys(replace(other, **of_others) for other in request.alternatives)
    request = replace(
        request, alternatives=tuple(other for other in others if other != Alternative()), **cleared
    )
    for key, text in size.items():
        request = with_setting(request, key, text)
    if "max_mem" in size:
        check_memory_range(request)
    elif (request.max_memory_mib or 0) < (request.memory_mib or 0):
        request = replace(request, max_memory_mib=None)
    # The features that follow from its fields are worked out anew.
    return replace(request, needs=tuple(one for one in request.needs if one not in FEATURE_OF_FIELD.values()))
