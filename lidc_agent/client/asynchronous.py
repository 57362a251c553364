"""The Python client for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Self, Unpack

from lidc_agent.client import cluster_sets, datasets
from lidc_agent.client.batches.plan import plan
from lidc_agent.client.batches.rows import plan_rows
from lidc_agent.client.batches.run import submit_all
from lidc_agent.client.cluster_sets import Found
from lidc_agent.client.commands import submitting
from lidc_agent.client.commands.command import Command
from lidc_agent.client.dataset import Dataset, dataset_of
from lidc_agent.client.jobs import filters, queries, retries, submission, uploads
from lidc_agent.client.jobs.job import Job, Why, job_of
from lidc_agent.client.jobs.options import FilterOptions, JobOptions, RetryOptions, check_options, request_of
from lidc_agent.client.jobs.request import (
    Params,
    as_text,
    build_query,
    build_selection,
    label_texts,
)
from lidc_agent.client.results import fetching, partial_outputs
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.tasks import concurrently
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import EVERY_JOB, WHY, JobFilter, OfJob, Stream
from lidc_agent.protocol.lake import REMOVE, SHARE, Change, Named
from lidc_agent.protocol.request import COMMAND_APP
from lidc_agent.units import parse_mbps

Source = str | os.PathLike[str]
Input = Source | Job | Dataset
# A sheet, or patterns.
Each = Source | Sequence[Source]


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

    async def submit(
        self,
        app: str,
        params: Params | None = None,
        *,
        each: Each | Mapping[str, Params] | None = None,
        columns: Mapping[str, str] | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Submit a job, and return once its home has stored it. The options are those of `lidc submit`.

        `each` makes it a batch. It is a sheet, patterns, or each sample's own parameters by its name.
        """
        request, selection = request_of(app, params, options)
        words = _column_words(each, columns)
        if each is None:
            return job_of(await submission.submit(self._session, request, selection))
        if isinstance(each, Mapping):
            batch = await plan_rows(self._session, request, each, selection)
        else:
            batch = await plan(self._session, request, _texts(each), words, selection)
        return job_of(await submit_all(self._session, batch))

    async def exec(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        shell: str | None = None,
        inputs: Iterable[Input] | Mapping[str, Input] = (),
        outputs: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        conda: Source | Sequence[Source] = (),
        conda_platform: str | None = None,
        image: str | None = None,
        each: Each | None = None,
        columns: Mapping[str, str] | None = None,
        sweep: Mapping[str, Iterable[object]] | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Submit your own command, as `lidc exec --detach` does. It takes the options of `submit` too.

        `inputs` lists sources, each at its own path, or maps paths in the job to their sources.
        `conda` is what `--conda` takes, or a list of such.
        """
        if isinstance(command, str) or isinstance(inputs, str) or isinstance(outputs, str):
            raise UsageError("`command`, `inputs` and `outputs` are lists; for a line of bash, give `shell`")
        pairs = inputs.items() if isinstance(inputs, Mapping) else ((None, source) for source in inputs)
        request, selection = request_of(COMMAND_APP, None, options)
        typed = Command(
            [os.fspath(word) for word in command or ()],
            shell,
            [
                (path, as_text(source) if isinstance(source, Job | Dataset) else os.fspath(source))
                for path, source in pairs
            ],
            [os.fspath(output) for output in outputs],
            env or {},
            image,
            selection.exclude,
            [conda] if isinstance(conda, str | os.PathLike) else conda,
            conda_platform,
        )
        words = _column_words(each, columns)
        if each is None and not sweep:
            return job_of(await submitting.submit(self._session, request, typed, selection))
        sweeps = {key.lower(): list(map(str, values)) for key, values in (sweep or {}).items()}
        sheets = () if each is None else _texts(each)
        batch = await submitting.plan(self._session, request, typed, sheets, words, sweeps, selection)
        return job_of(await submit_all(self._session, batch))

    async def put_conda(
        self,
        conda: Source | Sequence[Source],
        *,
        platform: str | None = None,
        gpu: bool = False,
        refresh: bool = False,
    ) -> str:
        """Lock a conda environment and put it in the lake, as `lidc conda put` does. Returns a value for `conda=`."""
        from lidc_agent.client.conda import environments

        return (await environments.put(self._session, conda, platform, gpu, refresh=refresh)).name

    async def find(
        self,
        count: int | str,
        *,
        require: str | None = None,
        such_that: str | None = None,
        rank: str | None = None,
        within: str | None = None,
        apart: str | None = None,
        bandwidth: str | None = None,
        app: str | None = None,
        timeout: float = 5,
    ) -> Found:
        """Return the best set of clusters that `timeout` seconds of search give. It reserves nothing."""
        query = build_query(count, such_that, rank, within, apart)
        trial = cluster_sets.dry_run_of(app, require)
        least_mbps = None if bandwidth is None else parse_mbps(bandwidth)
        return await cluster_sets.find(self._session, query, trial, timeout, least_mbps)

    async def status(self, job: Job | str) -> Job:
        return job_of(await queries.status(self._session, await self._id_of(job)))

    async def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """Return the job once it has ended, or raise TimeoutError after `timeout` seconds."""
        async with asyncio.timeout(timeout):
            return job_of(await queries.ended(self._session, await self._id_of(job)))

    async def wait_all(self, jobs: Iterable[Job | str], timeout: float | None = None) -> list[Job]:
        """Return the jobs in the same order, once all have ended."""
        async with asyncio.timeout(timeout), concurrently([self.wait(job) for job in jobs]) as waits:
            return list(await asyncio.gather(*waits))

    async def as_completed(self, jobs: Iterable[Job | str]) -> AsyncGenerator[Job, None]:
        """Yield each of the jobs when it ends, however it ends."""
        async with concurrently([self.wait(job) for job in jobs]) as waits:
            for wait in asyncio.as_completed(waits):
                yield await wait

    async def samples(self, batch: Job | str) -> dict[str, Job | None]:
        """Return each sample's job, without its `outputs`. It is None for a sample that has not been submitted."""
        _, entries = await queries.batch(self._session, await self._id_of(batch))
        return {entry.sample: job_of(entry.job) if entry.job else None for entry in entries}

    async def why(self, job: Job | str) -> Why:
        job_id = await self._id_of(job)
        told = await self._session.call_home(job_id, WHY, OfJob(job_id))
        return Why(
            job=job_of(told.job),
            history=tuple((note.at, note.text) for note in told.history),
            clusters=tuple((verdict.cluster, verdict.text) for verdict in told.clusters),
        )

    async def cancel(self, job: Job | str) -> Job:
        """A job that has already ended stays as it is."""
        return job_of(await queries.cancel(self._session, await self._id_of(job)))

    async def jobs(self, *, limit: int | None = None, **wanted: Unpack[FilterOptions]) -> list[Job]:
        """Your jobs at this agent that pass every filter, the newest last. With `limit`, only the newest."""
        check_options(wanted, FilterOptions, "a filter")
        return list(map(job_of, await queries.all_jobs(self._session, await self._filter_of(wanted), limit)))

    async def cancel_all(self, **wanted: Unpack[FilterOptions]) -> list[Job]:
        """Cancel the unfinished jobs that pass every filter, and return them. It needs at least one filter."""
        check_options(wanted, FilterOptions, "a filter")
        built = await self._filter_of(wanted)
        chosen = await filters.unfinished(self._session, built)
        return list(map(job_of, await filters.cancel_all(self._session, chosen, built.batch)))

    async def retry(self, *jobs: Job | str, **options: Unpack[RetryOptions]) -> list[Job]:
        """Submit failed or cancelled jobs again, and return the new jobs. Give jobs, batches or filters.

        If some cannot be retried, the others still are, and LidcError is raised afterwards.
        """
        check_options(options, RetryOptions, "a retry")
        size, wanted = retries.read_size(options), await self._filter_of(options)
        if jobs and wanted != EVERY_JOB:
            raise UsageError("give jobs or filters, and not both")
        if jobs:
            job_ids = await retries.named(self._session, [await self._id_of(job) for job in jobs])
        else:
            job_ids = await retries.matching(self._session, wanted)
        retried = await retries.retry(self._session, job_ids, size)
        if retried.errors:
            others = f"; {len(retried.jobs):,} others were retried" if retried.jobs else ""
            raise LidcError("; ".join(list(retried.errors.values())[:5]) + others)
        return list(map(job_of, retried.jobs))

    async def logs(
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
        async for page in queries.logs(
            self._session, await self._id_of(job), follow, stream=stream, attempt=attempt
        ):
            yield page

    async def fetch(
        self, job: Job | str, out: str | os.PathLike[str], *, overwrite: bool = False, partial: bool = False
    ) -> list[Path]:
        """Write a completed job's outputs into the folder `out`, and return their paths.

        Without `overwrite`, it refuses to replace a file that lidc did not write, or that has changed since.
        With `partial`, it fetches what a job that failed or was cancelled left in its working folder.
        """
        fetch = partial_outputs.fetch if partial else fetching.fetch
        fetched = await fetch(self._session, await self._id_of(job), Path(out), overwrite)
        for sample, error in fetched.errors.items():
            raise LidcError(f"sample {sample}: {error}")
        return fetched.paths

    async def put(
        self,
        path: Source,
        name: str,
        *,
        require: str | None = None,
        exclude: str | Iterable[str] = (),
        include: str | Iterable[str] = (),
        in_place: bool = False,
    ) -> str:
        """Store a file or a folder as ORG/PATH, as `lidc data put` does. Returns its full name, with the version."""
        session, source, selection = (
            self._session,
            Path(os.path.expanduser(path)),
            build_selection(exclude, include),
        )
        (parsed := DataName.parse(name)).check_fit_for(session.me.principal)
        if in_place:
            return str((await datasets.publish(session, source, parsed, require, selection)).name)
        listing = await datasets.read_listing(session, source, selection)
        return str((await datasets.put(session, source, parsed, listing, require)).name)

    async def upload(self, path: Source) -> str:
        """Send a file or a folder as a job's input is sent. Returns a name that many jobs can take in its place."""
        return str(await uploads.upload(self._session, Path(os.path.expanduser(path))))

    async def get(self, name: Dataset | str, path: Source, *, overwrite: bool = False) -> list[Path]:
        """Write a dataset, or one file or folder of it, to `path`. Returns the files' paths."""
        parsed = DataName.parse(as_text(name))
        policy = datasets.OtherVersions(self._session, parsed, overwrite)
        return await datasets.get(self._session, parsed, Path(os.path.expanduser(path)), policy=policy)

    async def datasets(self, prefix: str = "") -> list[Dataset]:
        """List your datasets, or those whose paths start with `prefix`, such as "refs/"."""
        return list(map(dataset_of, await datasets.listed(self._session, prefix)))

    async def share(
        self,
        name: Dataset | str,
        add: str | Iterable[str] = (),
        *,
        remove: str | Iterable[str] = (),
        public: bool = False,
        private: bool = False,
        require: str | None = None,
    ) -> Dataset:
        """As `lidc data share`, for all its versions. `add` and `remove` are its --with and --without."""
        change = Change(str(_whole(name)), _texts(add), _texts(remove), public or None, private, require)
        return dataset_of(await self._session.call(SHARE, change))

    async def pin(self, name: Dataset | str, pinned: bool = True) -> None:
        """Keep a result from expiring, or keep a copy of another agent's dataset at ours."""
        await datasets.pin(self._session, _whole(name), pinned)

    async def remove(self, name: Dataset | str) -> None:
        """Remove a dataset with all its versions."""
        await self._session.call(REMOVE, Named(str(_whole(name))))

    async def _id_of(self, job: Job | str) -> str:
        return await queries.resolve(self._session, job) if isinstance(job, str) else job.id

    async def _filter_of(self, options: FilterOptions) -> JobFilter:
        state, since = options.get("state"), options.get("since")
        return await filters.build_filter(
            self._session,
            [state] if isinstance(state, str) else state or (),
            options.get("app"),
            options.get("name"),
            [f"{key}={value}" for key, value in label_texts(options.get("labels")).items()],
            options.get("batch"),
            since.timestamp() if isinstance(since, datetime) else since,
        )


def _whole(name: Dataset | str) -> DataName:
    return DataName.parse(name) if isinstance(name, str) else replace(DataName.parse(name.name), version=None)


def _texts(given: Source | Iterable[Source]) -> tuple[str, ...]:
    return tuple(os.fspath(one) for one in ([given] if isinstance(given, str | os.PathLike) else given))


def _column_words(each: object, columns: Mapping[str, str] | None) -> list[str]:
    if columns and (each is None or isinstance(each, Mapping)):
        raise UsageError("`columns` names the columns of a sheet; give the sheet as `each`")
    return [f"{name}={header}" for name, header in (columns or {}).items()]
