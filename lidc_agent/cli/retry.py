"""`lidc retry`."""

import sys
from typing import Any

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.filters import Filters, filter_options
from lidc_agent.cli.job_tables import show_jobs
from lidc_agent.cli.jobs import ids_argument, yes_option
from lidc_agent.cli.output import confirm, dir_option, json_option, show, tell, via_option
from lidc_agent.cli.request import amount_options, max_mem_option
from lidc_agent.client.jobs import retries
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError

MOST_ERRORS_TOLD = 20


@click.command()
@ids_argument
@filter_options
@amount_options
@max_mem_option
@yes_option
@json_option
@via_option
@dir_option
def retry(ids: tuple[str, ...], yes: bool, as_json: bool, **given: Any) -> None:
    """Submit failed or cancelled jobs again, and print the new jobs' ids. Nothing is uploaded again.

    Give jobs, a batch or filters. Each job keeps its size, apart from the amounts that you give. A sample's new job
    takes its place in its batch. Exits 1 if a job could not be retried.
    """
    size = retries.read_size(given)
    filters = Filters(**{key: value for key, value in given.items() if key not in retries.SIZE_KEYS})
    if bool(ids) == (filters != Filters()):
        raise UsageError("give either ids of jobs or batches, or filters such as `--state Failed --since 1d`")

    async def choose(session: Session) -> list[str]:
        if ids:
            return await retries.named(session, ids)
        return await retries.matching(session, await filters.of_user(session))

    job_ids = in_session(choose)
    if job_ids and not (ids or yes):
        confirm(f"This retries {len(job_ids):,} job{'' if len(job_ids) == 1 else 's'}")
    retried = in_session(lambda session: retries.retry(session, job_ids, size))
    if as_json:
        show_jobs(retried.jobs, as_json)
    for job in () if as_json else retried.jobs:
        show(job.id)
    for error in list(retried.errors.values())[:MOST_ERRORS_TOLD]:
        tell(f"lidc: {error}")
    if len(retried.errors) > MOST_ERRORS_TOLD:
        tell(f"lidc: and {len(retried.errors) - MOST_ERRORS_TOLD:,} more were not retried")
    if not job_ids:
        tell("There is no failed job to retry.")
    sys.exit(bool(retried.errors))
