"""The Python client for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, Unpack

from lidc_agent.client import cluster_sets
from lidc_agent.client.cluster_sets import Found
from lidc_agent.client.commands import submitting
from lidc_agent.client.commands.command import Command
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.jobs.job import Job, job_of
from lidc_agent.client.jobs.options import JobOptions, request_of
from lidc_agent.client.jobs.request import (
    Params,
    build_query,
)
from lidc_agent.client.results import fetching
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.jobs import Stream
from lidc_agent.protocol.request import COMMAND_APP, check_job_id

Source = str | os.PathLike[str]


class AsyncClient:
    """Submits and follows jobs as the user of a folder: `dir`, else LIDC_DIR, else the usual place.

    Every method raises LidcError for an expected failure. A job that fails is no error: see `Job.state`.
    """

    def __init__(self, dir: str | os.PathLike[str] | None = None) -> None:
        self._folder = Folder(dir)

    @cached_property
    def _session(self) -> Session:
        return Session.of(self._folder)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        if session := vars(self).pop("_session", None):
            await session.close()

    async def submit(self, app: str, params: Params | None = None, **options: Unpack[JobOptions]) -> Job:
        """Submit a job, and return once its home has stored it. The options are those of `lidc submit`."""
        return job_of(await submission.submit(self._session, *request_of(app, params, options)))

    async def exec(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        shell: str | None = None,
        inputs: Iterable[Source] | Mapping[str, Source] = (),
        outputs: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        image: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Submit your own command, as `lidc exec --detach` does. It takes the options of `submit` too.

        `inputs` lists sources, each at its own path, or maps paths in the job to their sources.
        """
        if isinstance(command, str) or isinstance(inputs, str) or isinstance(outputs, str):
            raise UsageError("`command`, `inputs` and `outputs` are lists; for a line of bash, give `shell`")
        pairs = inputs.items() if isinstance(inputs, Mapping) else ((None, source) for source in inputs)
        request, selection = request_of(COMMAND_APP, None, options)
        typed = Command(
            [os.fspath(word) for word in command or ()],
            shell,
            [(path, os.fspath(source)) for path, source in pairs],
            [os.fspath(output) for output in outputs],
            env or {},
            image,
            selection.exclude,
        )
        return job_of(await submitting.submit(self._session, request, typed, selection))

    async def find(
        self,
        count: int | str,
        *,
        require: str | None = None,
        such_that: str | None = None,
        rank: str | None = None,
        within: str | None = None,
        apart: str | None = None,
        app: str | None = None,
        timeout: float = 5,
    ) -> Found:
        """Return the best set of clusters that `timeout` seconds of search give. It reserves nothing."""
        query = build_query(count, such_that, rank, within, apart)
        return await cluster_sets.find(self._session, query, cluster_sets.dry_run_of(app, require), timeout)

    async def status(self, job: Job | str) -> Job:
        return job_of(await queries.status(self._session, _id_of(job)))

    async def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """Return the job once it has ended, or raise TimeoutError after `timeout` seconds."""
        async with asyncio.timeout(timeout):
            return job_of(await queries.ended(self._session, _id_of(job)))

    async def cancel(self, job: Job | str) -> Job:
        """A job that has already ended stays as it is."""
        return job_of(await queries.cancel(self._session, _id_of(job)))

    def logs(
        self,
        job: Job | str,
        *,
        follow: bool = False,
        stream: Stream | None = None,
        attempt: int | None = None,
    ) -> AsyncIterator[bytes]:
        """Yield what the program has printed so far or, with `follow`, until the job ends.

        `stream` is "stdout" or "stderr". If part of it was lost, LidcError is raised after the rest has been yielded.
        `attempt` is counted from 1.
        """
        return queries.logs(self._session, _id_of(job), follow, stream=stream, attempt=attempt)

    async def fetch(
        self, job: Job | str, out: str | os.PathLike[str], *, overwrite: bool = False
    ) -> list[Path]:
        """Write a completed job's outputs into the folder `out`, and return their paths.

        Without `overwrite`, it refuses to replace a file that lidc did not write, or that has changed since.
        """
        fetched = await fetching.fetch(self._session, _id_of(job), Path(out), overwrite)
        for sample, error in fetched.errors.items():
            raise LidcError(f"sample {sample}: {error}")
        return fetched.paths


def _id_of(job: Job | str) -> str:
    return check_job_id(job if isinstance(job, str) else job.id)
