"""Moves a task's inputs from the stores into the lake, and its outputs from the lake to the stores."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from lidc_agent.client import datasets
from lidc_agent.client.jobs.uploads import upload_name
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.tasks import KeyedLocks, finished, for_each
from lidc_agent.lake import files
from lidc_agent.lake.space import check_disk
from lidc_agent.protocol.data import MAX_FILES, DataName, Listing
from lidc_agent.tes import translation
from lidc_agent.tes.models import FileType, Input, Output, OutputFileLog, Task
from lidc_agent.tes.stores.access import Access, below, canonical, shown
from lidc_agent.tes.stores.interface import Fetched, Stop, hashed_file, save

T = TypeVar("T")

TASKS_AT_ONCE_PER_USER, FILES_AT_ONCE, THREADS = 4, 4, 32
# With the pauses between them, they outlast a minute in which a store does not answer.
TRIES = 7


class Staging:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._turns = KeyedLocks(TASKS_AT_ONCE_PER_USER)
        # A slow store must not take the threads that the rest of the agent needs.
        self._threads = ThreadPoolExecutor(THREADS, "tes")

    def delete_leftovers(self) -> None:
        """Blocks."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def bring_inputs(self, session: Session, access: Access, task_id: str, task: Task) -> list[str]:
        """Returns their names in the lake."""
        inputs = task.inputs or ()
        names: dict[int, str] = {}

        async def bring(index: int) -> None:
            one = inputs[index]
            with _explained(
                f"the input {one.path if one.is_inline else shown(one.url or '')} cannot be read"
            ):
                path, listing = await self._transfer(partial(_fetch, access, one, scratch / str(index)))
                name = upload_name(session.me.principal, listing, PurePosixPath(one.path).name)
                manifest = await session.retrying(partial(datasets.put, session, path, name, listing))
                await asyncio.to_thread(files.check_unchanged, listing, path)
                names[index] = str(manifest.name)

        if inputs:
            async with self._folder_for(session, task_id) as scratch:
                await for_each(range(len(inputs)), bring, FILES_AT_ONCE)
        return [names[index] for index in range(len(inputs))]

    async def write_outputs(
        self, session: Session, access: Access, task_id: str, task: Task, results: DataName
    ) -> "Written":
        """Write each output that the results have. One that fails does not keep back the others."""
        written = Written()

        async def write(found: tuple[Output, translation.Match]) -> None:
            output, match = found
            url, source = below(output.url, match.inner), scratch / match.path
            try:
                with _explained(f"the output {shown(url)} cannot be written"):
                    if match.is_folder:
                        await self._transfer(lambda _: access.place(url, True).make_folder())
                    else:
                        await self._transfer(lambda stop: access.place(url, True).write(source, stop))
                        written.files.append(OutputFileLog(url, f"/{match.path}", str(source.stat().st_size)))
            except LidcError as error:
                written.problems.append(str(error))

        async with self._folder_for(session, task_id) as scratch:
            listing = await session.retrying(partial(datasets.listing_of, session, results))
            check_disk(scratch, listing.size_bytes, "the lake's disk")
            await session.retrying(partial(datasets.get, session, results, scratch))
            found = await asyncio.to_thread(written.match, task, listing)
            await for_each(found, write, FILES_AT_ONCE)
        written.files.sort(key=lambda one: one.path)
        return written

    @asynccontextmanager
    async def _folder_for(self, session: Session, task_id: str) -> AsyncIterator[Path]:
        folder = self._scratch / task_id
        async with self._turns.hold(session.me.principal):
            try:
                self._scratch.mkdir(mode=0o700, exist_ok=True)
                folder.mkdir(exist_ok=True)
                yield folder
            finally:
                await finished(asyncio.ensure_future(asyncio.to_thread(shutil.rmtree, folder, True)))

    async def _transfer(self, work: Callable[[Stop], T]) -> T:
        stop, loop = Stop(), asyncio.get_running_loop()

        async def once() -> T:
            running = loop.run_in_executor(self._threads, work, stop)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                stop.set()
                await finished(asyncio.gather(running, return_exceptions=True))
                raise

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Unreachable),
            stop=stop_after_attempt(TRIES),
            wait=wait_exponential(),
            reraise=True,
        )
        return await retrying(once)


class Written:
    """What came of a task's outputs."""

    def __init__(self) -> None:
        self.files: list[OutputFileLog] = []
        self.problems: list[str] = []
        # By the output's place in the task.
        self.types: dict[int, FileType] = {}

    def match(self, task: Task, results: Listing) -> list[tuple[Output, translation.Match]]:
        found: dict[tuple[str, ...], tuple[Output, translation.Match]] = {}
        for index, output in enumerate(task.outputs or ()):
            matches = list(translation.matches(output, results))
            if not translation.has_wildcards(output):
                if matches:
                    self.types[index] = "DIRECTORY" if matches[0].inner or matches[0].is_folder else "FILE"
                else:
                    self.problems.append(f"the output {output.path} is missing, or is a link to nothing")
            for match in matches:  # Two patterns may match one file, which is then written once.
                url = below(output.url, match.inner)
                _, first = found.setdefault(canonical(url), (output, match))
                if first.path != match.path and not (first.is_folder and match.is_folder):
                    self.problems.append(f"/{first.path} and /{match.path} would both be at {shown(url)}")
            if len(found) > MAX_FILES:
                raise LidcError(f"they are over {MAX_FILES:,} files; pack them into an archive")
        return list(found.values())


def _fetch(access: Access, one: Input, scratch: Path, stop: Stop) -> Fetched:
    if one.is_inline:
        save(BytesIO((one.content or "").encode()), scratch, stop)
        return hashed_file(scratch, stop)
    fetched = access.place(one.url or "").fetch(scratch, stop)
    if one.type == "DIRECTORY" and not fetched.listing.folder:
        raise LidcError("it is a file, and its type is DIRECTORY")
    return fetched


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except LidcError as error:
        raise LidcError(f"{what}: {error}") from None
    except OSError as error:
        raise LidcError(f"{what}: {error.strerror or error}") from None
