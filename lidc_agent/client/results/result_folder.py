"""Keeps a hidden record beside fetched results, and uses it to tell lidc's files from the user's.

Each job has a file `.lidc-job-ID.json` in the folder that its outputs went to. docs/results.md describes it.
"""

import asyncio
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from lidc_agent.client.partial_download import Replaceable, named, not_among
from lidc_agent.errors import InTheWay
from lidc_agent.host.storage import Storage
from lidc_agent.lake.steps import stepwise
from lidc_agent.protocol.data import OWN_PREFIX, Entry, path_problem
from lidc_agent.protocol.jobs import Input, Provenance, Status
from lidc_agent.protocol.request import JobId

_RECORD = OWN_PREFIX + "job-{}.json"
_STALE = OWN_PREFIX + "stale-{}"
# These say nothing of how a result came about.
_LEFT_OUT_OF_REQUEST = ("edition", "framework")


class Output(msgspec.Struct, frozen=True, omit_defaults=True):
    """One fetched file, as lidc wrote it."""

    size_bytes: int
    checksum: str
    # The user had a file with the same content there already, so it stays hers.
    was_there: bool = False


class Record(msgspec.Struct, frozen=True):
    """Which job made the files in a folder, and from what."""

    job: JobId
    app: str
    app_version: str = ""
    app_digest: str = ""
    installation: str = ""
    cluster: str | None = None
    submitted_at: float = 0.0
    batch: str | None = None
    sample: str | None = None
    series: str = ""
    request: dict[str, Any] = {}
    inputs: dict[str, tuple[Input, ...]] = {}
    outputs: dict[str, Output] = {}

    @staticmethod
    def of(job: Status, provenance: Provenance | None) -> "Record":
        """There is no provenance while the job's home is out of touch."""
        app = job.app.partition("@")[0]
        record = Record(
            job.id,
            app,
            cluster=job.cluster,
            submitted_at=job.submitted_at,
            batch=job.batch,
            sample=job.sample,
        )
        if provenance is None:
            return record
        request = msgspec.to_builtins(provenance.request)
        return replace(
            record,
            app_version=provenance.app_version,
            app_digest=provenance.app_digest.hex(),
            installation=provenance.installation.hex(),
            series=provenance.series.hex(),
            request={key: value for key, value in request.items() if key not in _LEFT_OUT_OF_REQUEST},
            inputs=provenance.inputs,
        )

    @property
    def own_outputs(self) -> dict[str, Output]:
        return {path: output for path, output in self.outputs.items() if not output.was_there}


def read_records(folder: Path) -> list[Record]:
    """A record that cannot be read is passed over, so its files count as the user's. Blocks."""
    records = []
    for path in folder.glob(_RECORD.format("*")):
        with suppress(OSError, msgspec.DecodeError, RecursionError):
            record = msgspec.json.decode(path.read_bytes(), type=Record)
            if path.name == _RECORD.format(record.job) and not any(map(path_problem, record.outputs)):
                records.append(record)
    return records


class ResultFolder:
    """Lets a job's outputs replace only files that lidc wrote and that nobody has changed since."""

    def __init__(self, folder: Path, record: Record, overwrite: bool) -> None:
        self.overwrite = overwrite
        self._folder = folder
        self._record = record

    async def replaceable(self, paths: Sequence[str]) -> Replaceable:
        return await asyncio.to_thread(_written_by_us, self._folder)

    def refusal(self, target: Path, paths: Sequence[str]) -> InTheWay:
        fetch = f"lidc fetch {self._record.job}"
        return InTheWay(
            f"{_would_replace(target, paths)}, so nothing was written. "
            f"`{fetch} --out OTHER` puts the outputs elsewhere, and --overwrite replaces what is there"
        )

    def before_move(self, entries: Sequence[Entry], written: Collection[str]) -> Collection[str]:
        """Write the record before the files, so that after a crash both old and new files are known to be ours."""
        known = _written_by_us(self._folder)
        ours = {e.path for e in entries if e.path not in written and e.checksum in known.get(e.path, ())}
        outputs = {
            entry.path: Output(
                entry.size_bytes, entry.checksum, not (entry.path in written or entry.path in ours)
            )
            for entry in entries
        }
        self._record = replace(self._record, outputs=outputs)
        _save(self._folder, self._record)
        return ours

    def after_move(self) -> None:
        for other in read_records(self._folder):
            if other.job != self._record.job and not other.outputs.keys().isdisjoint(self._record.outputs):
                _forget(self._folder, other, self._record.outputs)


async def check_room(folder: Path, outputs: Iterable[str]) -> None:
    """Before a job runs: refuse if one of the outputs that its app always writes would replace a file of the user's."""
    places = {path: folder / path for path in outputs if not path_problem(path)}
    if occupied := [
        path for path, place in places.items() if os.path.lexists(place) and not os.path.isdir(place)
    ]:
        known = await asyncio.to_thread(_written_by_us, folder)
        if foreign := await stepwise(not_among(folder, {path: known.get(path, ()) for path in occupied})):
            raise InTheWay(
                f"{_would_replace(folder, foreign)}, so the job was not submitted. "
                "Give another --out, or --overwrite to replace what is there"
            )


async def set_aside(folder: Path, is_stale: Callable[[Record, str], bool]) -> list[str]:
    """Move stale outputs that are as lidc wrote them into a hidden folder. Returns what to tell the user."""
    notes = []
    for record in await asyncio.to_thread(read_records, folder):
        stale = {
            path: (output.checksum,)
            for path, output in record.own_outputs.items()
            if is_stale(record, path) and os.path.lexists(folder / path)
        }
        edited = await stepwise(not_among(folder, stale))
        if unchanged := sorted(stale.keys() - edited):
            aside = await asyncio.to_thread(_move_aside, folder, record, unchanged)
            notes.append(f"moved the outputs of the earlier job {record.job} to {aside}")
        if edited:
            notes.append(
                f"warning: {named(folder, edited)}: from the earlier job {record.job}, and edited since"
            )
    return notes


def _move_aside(folder: Path, record: Record, paths: list[str]) -> Path:
    aside = folder / _STALE.format(record.job)
    aside.mkdir(exist_ok=True)
    _save(aside, record)
    for path in paths:
        (aside / path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(folder / path, aside / path)
        with suppress(OSError):  # It stops at the first folder that is not empty.
            os.removedirs((folder / path).parent)
    _forget(folder, record, set(paths))
    return aside


def _would_replace(folder: Path, paths: Sequence[str]) -> str:
    return (
        f"the outputs would replace {named(folder, paths)}, which lidc did not write or which changed since"
    )


def _written_by_us(folder: Path) -> dict[str, set[str]]:
    known: dict[str, set[str]] = {}
    for record in read_records(folder):
        for path, output in record.own_outputs.items():
            known.setdefault(path, set()).add(output.checksum)
    return known


def _forget(folder: Path, record: Record, paths: Collection[str]) -> None:
    if left := {path: output for path, output in record.outputs.items() if path not in paths}:
        _save(folder, replace(record, outputs=left))
    else:
        (folder / _RECORD.format(record.job)).unlink(missing_ok=True)


def _save(folder: Path, record: Record) -> None:
    path, text = folder / _RECORD.format(record.job), msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    if not (path.is_file() and path.read_bytes() == text):
        # As readable as the folder, so that colleagues who share it can see where the results came from.
        Storage().write(path, text, folder.stat().st_mode & 0o664)
