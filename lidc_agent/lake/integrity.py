"""Verifies the files of this agent's own datasets before they are reused or served.

A damaged result or log is removed from the catalog, so that its job is run again. What a user put or pinned is never
removed. Its readers are told that uploading it again repairs it.
"""

import logging
from collections.abc import Collection

from cachetools import LRUCache

from lidc_agent.errors import LidcError
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.blobs import blob_of
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import JOBS, UPLOADS, Entry, Manifest
from lidc_agent.protocol.identity import Principal

log = logging.getLogger(__name__)

REMEMBERED_CHECKS = 4096


class Integrity:
    def __init__(self, catalog: Catalog, contents: Contents, me: Principal) -> None:
        # The id of each job whose result or log is dropped. Emitted inside the transaction that drops it.
        self.result_dropped: Signal[str] = Signal()
        self._catalog = catalog
        self._contents = contents
        self._me = me
        self._tasks = Tasks()
        # By a content's id and the digest of the part that was checked: what its last check found.
        self._problems: LRUCache[tuple[int, bytes], Entry | OSError] = LRUCache(REMEMBERED_CHECKS)

    async def close(self) -> None:
        await self._tasks.close()

    async def check(self, path: str, wait_s: float | None = None) -> bool | None:
        """Whether the newest version is there and sound. None if that is not known within `wait_s`."""
        if (version := self._catalog.version(path)) is None:
            return False
        key = version.content, version.manifest.digest
        self._tasks.start(self._check(key, None, afresh=False), key)
        await self._tasks.join(key, wait_s)
        return None if key in self._tasks else key not in self._problems

    def is_being_checked(self, path: str) -> bool:
        version = self._catalog.version(path)
        return version is not None and (version.content, version.manifest.digest) in self._tasks

    def is_lost(self, path: str) -> bool:
        """Whether it is gone, or was damaged at its last check. Reads no file."""
        version = self._catalog.version(path)
        return version is None or isinstance(
            self._problems.get((version.content, version.manifest.digest)), Entry
        )

    async def require_sound(
        self, manifest: Manifest, content: Content, afresh: bool = False, wait_s: float | None = HOLD_S
    ) -> None:
        """Raises if damage is found within `wait_s`. A longer check goes on; readers check each chunk themselves.

        With `afresh`, files that look untouched are read too, as after a reader has got a wrong chunk.
        """
        key = content.id, manifest.digest
        # A check that is under way may have skipped those files, so an `afresh` one does not share it.
        task_key = (key, "afresh") if afresh else key
        self._tasks.start(self._check(key, content, afresh), task_key)
        await self._tasks.join(task_key, wait_s)
        if task_key not in self._tasks and (problem := self._problems.get(key)):
            raise LidcError(self._explained(manifest, problem))

    async def _check(self, key: tuple[int, bytes], part: Content | None, afresh: bool) -> None:
        try:
            content = part or await self._contents.load(key[0])
            damaged = await self._contents.damaged_files(content, afresh)
        except OSError as error:
            self._problems[key] = error.with_traceback(None)
            return
        except LidcError:  # It has been removed meanwhile.
            return
        if damaged:
            self._problems[key] = damaged[0]
            self._drop_results(damaged)
        else:
            self._problems.pop(key, None)

    def _drop_results(self, damaged: Collection[Entry]) -> None:
        """Equal files are stored once, so the results of several jobs may have been hit."""
        blobs = {blob_of(entry) for entry in damaged}
        for path in self._catalog.drop_results_using(blobs, self._dropped):
            log.warning("%s is damaged in the lake and has been dropped, so its job will be run again", path)

    def _dropped(self, path: str) -> None:
        self.result_dropped.emit(path.split("/")[1])

    def _explained(self, manifest: Manifest, problem: Entry | OSError) -> str:
        name, top = manifest.name.short, manifest.path.partition("/")[0]
        if isinstance(problem, OSError):
            return f"{self._me} cannot read {name} in its lake: {problem.strerror}"
        advice = {
            JOBS: "Run the job again to recreate it",
            UPLOADS: "Submit the job again to send the file again",
        }.get(top, "Its owner can repair it by uploading it again with `lidc data put`")
        return (
            f"{name} is damaged in the lake of {self._me}: {problem.path or 'the file'} "
            f"is gone or does not match its hash. {advice}"
        )
