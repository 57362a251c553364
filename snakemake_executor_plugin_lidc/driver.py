"""Submits tasks, waits for them and brings their files back, in an event loop on a thread of its own."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lidc_agent import AsyncClient, Job, LidcError
from snakemake_executor_plugin_lidc import job_script, outputs
from snakemake_executor_plugin_lidc.inputs import Inputs
from snakemake_executor_plugin_lidc.ledger import Ledger, size_of
from snakemake_executor_plugin_lidc.model import OWN_FOLDER, Task

# How long a job waits before we first say why. Each later look comes after twice as long, up to the second figure.
FIRST_LOOK_S, LATEST_LOOK_S = 5, 300
CANCEL_PATIENCE_S = 30
SHOWN_LOG_BYTES = 8192
WORTH_FOLLOWING_BYTES = 2**20
_COMMAND_NOT_FOUND = 127

# Takes None for a success, and otherwise what went wrong.
Report = Callable[[str | None], None]


class Driver:
    def __init__(self, lidc_dir: str | None, logger: Any) -> None:
        self.ledger = Ledger()
        self._logger = logger
        self._client = AsyncClient(lidc_dir)
        self._scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=OWN_FOLDER)).absolute()
        self._inputs = Inputs(self._client, self.ledger, self._scratch, logger.info)
        self._running: set[asyncio.Task[None]] = set()
        # Where this run's jobs ran, by the names of their outputs.
        self._clusters: dict[str, str | None] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="lidc", daemon=True).start()

    def start(self, stages: Sequence[Sequence[Task]], report: Report) -> None:
        def create() -> None:
            self._running.add(running := asyncio.create_task(self._run_stages(stages, report)))
            running.add_done_callback(self._running.discard)

        self._loop.call_soon_threadsafe(create)

    def close(self) -> None:
        """Cancel the jobs that have not ended."""
        if self._scratch.exists():
            asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def _stop(self) -> None:
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        # Uploads that several steps shared outlive those steps.
        shared = self._inputs.cancel_uploads()
        await asyncio.gather(*shared, return_exceptions=True)
        await self._client.close()

    async def _run_stages(self, stages: Sequence[Sequence[Task]], report: Report) -> None:
        problems: list[str] = []
        for stage in stages:
            # If this is cancelled, it ends only when every task has cancelled its job.
            async with asyncio.TaskGroup() as group:
                tries = [group.create_task(self._try(task)) for task in stage]
            if problems := list(filter(None, (one.result() for one in tries))):
                break
        # Snakemake takes a lock here, which it holds while it chooses the next jobs.
        await asyncio.to_thread(report, "\n".join(problems) or None)

    async def _try(self, task: Task) -> str | None:
        try:
            return await self._run(task)
        except (LidcError, OSError) as error:
            return f"{task.options['name']}: {error}"
        except Exception:  # Unreported, it would leave Snakemake waiting for ever.
            return traceback.format_exc()

    async def _run(self, task: Task) -> str | None:
        began_ns = time.time_ns()
        job = await self._run_job(task)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            if job.state != "Completed":
                return await self._explain(task, job, Path(folder))
            self._clusters[job.output()] = job.cluster
            await asyncio.gather(self._fetch(job, folder), self._show_streams(job))
            await asyncio.to_thread(
                outputs.place, task, job, Path(folder), began_ns, self.ledger, self._logger.warning
            )
        return None

    async def _run_job(self, task: Task) -> Job:
        """An earlier run's results may have expired, or be at another agent. Then the local files are sent."""
        command, files = job_script.command_of(task)
        conda = await self._inputs.environment(task.software, bool(task.options.get("gpu")))
        options = {**task.options, "conda": conda or (), "image": task.software.image}
        sources = await self._inputs.of(task, files, trusts_earlier_runs=True)
        options["rank"] = await asyncio.to_thread(self._rank, sources)
        if any(
            name.startswith("job:") and not self.ledger.is_of_this_run(at) for at, name in sources.items()
        ):
            with suppress(LidcError):
                job = await self._exec(command, sources, options)
                if job.state != "Failed" or job.exit_code is not None or job.started_at:
                    return job
            sources = await self._inputs.of(task, files, trusts_earlier_runs=False)
        return await self._exec(command, sources, options)

    def _rank(self, sources: dict[str, str]) -> str | None:
        """Prefer the cluster that made most of the inputs' bytes, if it has room.

        Left alone, the home weighs the transfer against the run times of earlier commands, which say little here.
        """
        held = Counter[str]()
        for path, name in sources.items():
            if cluster := self._clusters.get(name.partition("/")[0]):
                held[cluster] += size_of(path)
        for cluster, size_bytes in held.most_common(1):
            if size_bytes >= WORTH_FOLLOWING_BYTES:
                return f'ifThenElse(TARGET.Cluster == "{cluster}", 1, 0)'
        return None

    async def _exec(self, command: list[str], sources: dict[str, str], options: dict[str, Any]) -> Job:
        submitting = asyncio.create_task(self._client.exec(command, inputs=sources, **options))
        try:
            # If it were interrupted, the job might exist and we would not have its id.
            job = await asyncio.shield(submitting)
            self._logger.info(f"lidc: {options['name']} is job {job.id}")
            return await self._wait(job)
        except asyncio.CancelledError:
            await self._cancel(submitting, options["name"])
            raise
        except LidcError:
            if not submitting.exception():  # We can no longer follow it, and the step may be tried again.
                await self._cancel(submitting, options["name"])
            raise

    async def _wait(self, job: Job) -> Job:
        patience_s, told = FIRST_LOOK_S, ""
        while True:
            with suppress(TimeoutError):
                return await self._client.wait(job, patience_s)
            patience_s = min(2 * patience_s, LATEST_LOOK_S)
            with suppress(LidcError):
                job = await self._client.status(job)
                if job.state == "Pending" and job.reason != told:
                    told = job.reason
                    self._logger.info(f"lidc: {job.name} waits: {told}; see `lidc why {job.id}`")

    async def _cancel(self, submitting: asyncio.Task[Job], name: str) -> None:
        try:
            async with asyncio.timeout(CANCEL_PATIENCE_S):
                await self._client.cancel(await submitting)
        except (LidcError, TimeoutError):
            self._logger.warning(f"lidc: {name} may still be running; see `lidc jobs`")

    async def _fetch(self, job: Job, folder: str) -> None:
        """Reading its dataset takes half the calls of `fetch`, which also writes a record that we do not keep."""
        dataset = re.match(rf".*?/jobs/{job.id}/\d+/out(?=/)", job.outputs[0]) if job.outputs else None
        # No name is listed for an empty folder.
        if dataset and not job.provisional:
            await self._client.get(dataset[0], folder)
        else:
            await self._client.fetch(job, folder)

    async def _show_streams(self, job: Job) -> None:
        """A stream that was cut short is no reason to fail the step."""
        with suppress(LidcError):
            if await self._printed(job):
                async for part in self._client.logs(job, stream="stdout"):
                    _write(sys.stdout, part)
                async for part in self._client.logs(job, stream="stderr"):
                    _write(sys.stderr, part)

    async def _printed(self, job: Job) -> bytes:
        tail = b""
        with suppress(LidcError):
            async for part in self._client.logs(job):
                tail = (tail + part)[-SHOWN_LOG_BYTES:]
        return tail

    async def _explain(self, task: Task, job: Job, folder: Path) -> str:
        place = f" at {job.cluster}" if job.cluster else ""
        lines = [f"{job.name}: job {job.id} {job.state.lower()}{place}: {job.reason}"]
        texts = {"What it printed": await self._printed(job)}
        if job.cluster and (kept := task.products if task.keeps_incomplete else task.logs):
            try:
                await self._client.fetch(job, folder, partial=True)
            except LidcError as error:
                lines.append(f"Its log files could not be fetched: {error}")
            await asyncio.to_thread(outputs.move_in, task, kept, folder)
            texts |= {f"Its log {path}": _tail(path) for path in task.logs if os.path.isfile(path)}
        for title, text in texts.items():
            lines += [f"{title}:", text.decode(errors="replace").rstrip()] if text.strip() else []
        if job.exit_code == _COMMAND_NOT_FOUND and not task.hint:
            lines.append(
                "Programs on your PATH are not sent. Give the rule a `conda:` file, and add --sdm conda."
            )
        elif b"No such file" in b"".join(texts.values()):
            lines.append(
                "If it reads a file that was not sent, add that to `input:` or `resources: lidc_include`."
            )
        return "\n".join(filter(None, [*lines, task.hint]))


def _tail(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - SHOWN_LOG_BYTES))
        return file.read()


def _write(stream: Any, part: bytes) -> None:
    stream.flush()
    stream.buffer.write(part)
    stream.buffer.flush()
