"""`lidc backup`. It copies only undamaged files, and never replaces a backup with a worse one."""

import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from lidc_agent.admin import backup_file, store
from lidc_agent.admin.backup_file import DATABASE, FORMAT, LAKE_FORMAT, MARK, SET_UP, SHIPPED
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.database_check import DamagedDatabase, check_pages, reading
from lidc_agent.lake.blobs import is_sound_blob


@dataclass(frozen=True)
class Backup:
    """What a backup wrote, and what it had to leave out."""

    path: Path
    # Why it was not written under the name that was asked for.
    kept_because: str
    # The lake's files that it lacks because they are damaged or missing, and the datasets that those belong to.
    lacking: int
    damaged_datasets: list[str]
    # The lake's files that their owners removed before they could be copied.
    removed: int


def back_up(folder: Folder, target: Path) -> Backup:
    if target.exists() and (problem := _not_ours(folder, target)):
        raise LidcError(f"{target} exists and {problem}; choose another name")
    with tempfile.TemporaryDirectory(prefix=".lidc-", dir=target.parent) as scratch:
        snapshot, temporary = Path(scratch, "agent.db"), Path(scratch, "backup.tar")
        _take_snapshot(folder, snapshot)
        left_out = _write(folder, snapshot, temporary)
        lacking = _still_kept(folder, left_out)
        path, kept_because = _choose_path(folder, target, snapshot, lacking)
        with reading(snapshot) as then:
            damaged = store.datasets_using(
                then, lacking, folder.keystore.identity("agent").principal.org.name
            )
        folder.storage.sync(temporary)
        temporary.replace(path)
    folder.storage.sync(target.parent)
    return Backup(path, kept_because, len(lacking), damaged, len(left_out - lacking))


def _take_snapshot(folder: Folder, snapshot: Path) -> None:
    """An older database is not migrated, so that a backup from before an upgrade is a way back."""
    folder.require_agent()
    if not folder.pairing.check():
        folder.database().close()
    folder.check_pages(thorough=True)
    with reading(folder.database_path) as database:
        database.execute("VACUUM INTO ?", (str(snapshot),))
    try:
        check_pages(snapshot)
    except DamagedDatabase as error:
        raise LidcError(
            f"the database's copy in {snapshot.parent.parent} {error.problem}, so no backup was written"
        ) from None


def _write(folder: Folder, snapshot: Path, temporary: Path) -> set[bytes]:
    """Returns the blobs that were left out."""
    left_out = set()
    temporary.touch(0o600)
    with tarfile.open(temporary, "w", dereference=True) as tar, reading(snapshot) as then:
        backup_file.add_mark(tar)
        for path, name in (*_small_files(folder), (snapshot, DATABASE)):
            backup_file.add_with_checksum(tar, path, name)
        for blob in store.kept_blobs(then):
            path = folder.lake / "blobs" / blob.hex()
            with suppress(FileNotFoundError):
                if is_sound_blob(path):
                    tar.add(path, backup_file.blob_name(blob))
                    continue
            left_out.add(blob)
    return left_out


def _small_files(folder: Folder) -> Iterator[tuple[Path, str]]:
    """Each with its name in the backup."""
    yield folder.settings_path, folder.settings_path.name
    for name in SET_UP:
        for path in sorted(filter(Path.is_file, (folder.root / name).glob("[!.]*"))):
            yield path, f"{name}/{path.name}"
    for path in sorted((folder.state / "shipped").glob("*/[!.]*.toml")):
        yield path, f"{SHIPPED}/{path.parent.name}/{path.name}"
    if (folder.lake / "format").exists():
        yield folder.lake / "format", LAKE_FORMAT


def _still_kept(folder: Folder, blobs: set[bytes]) -> set[bytes]:
    with reading(folder.database_path) as now:
        return {blob for blob in blobs if store.is_kept(now, blob)}


def _choose_path(folder: Folder, target: Path, snapshot: Path, lacking: set[bytes]) -> tuple[Path, str]:
    """The first of FILE, FILE.new, FILE.new2 and so on where nothing would be lost, and why that is not FILE."""
    path = target
    reasons = list[str]()
    for number in count(1):
        if not path.exists():
            break
        if not (reason := _not_ours(folder, path) or _loss(folder, path, snapshot, lacking)):
            break
        reasons.append(reason)
        path = target.with_name(f"{target.name}.new{number if number > 1 else ''}")
    return path, reasons[0] if reasons else ""


def _not_ours(folder: Folder, path: Path) -> str:
    """Say why the file is not this agent's backup, if so. Another agent's may hold the last copy of its keys."""
    key = folder.keystore.key_path("agent")
    ours = key.read_bytes()
    name = str(key.relative_to(folder.root))
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path) as tar:
        if (first := tar.next()) and first.name == MARK:
            if backup_file.read_start(tar, first).strip() != b"%d" % FORMAT:
                return "is from a newer lidc-agent"
            if not (theirs := next((member for member in tar if member.name == name), None)):
                return "is not a whole backup"
            is_ours = backup_file.read_start(tar, theirs, len(ours) + 1) == ours
            return "" if is_ours else "is the backup of another agent"
    return "is not a backup"


def _loss(folder: Folder, earlier: Path, snapshot: Path, lacking: set[bytes]) -> str:
    """Say what the earlier backup has that the new one lacks, if anything."""
    worse_files = "the new backup lacks files that are damaged or missing in the lake"
    with tempfile.TemporaryDirectory(dir=snapshot.parent) as scratch, tarfile.open(earlier) as tar:
        theirs = Path(scratch, "agent.db")
        try:
            member = next(member for member in tar if member.name == DATABASE)
            backup_file.unpack(tar, member, theirs, folder.storage)
            with reading(theirs) as database:
                if lost := store.lost_history(database, snapshot):
                    return f"it has {lost} that the agent's database does not"
                # Files that the earlier backup lacked too are no new loss.
                lacked = {blob for blob in store.kept_blobs(database) if blob in lacking}
                if lacked:
                    lacked -= {backup_file.blob_named(name) for name in tar.getnames()}
        except (StopIteration, EOFError, tarfile.TarError, DamagedDatabase):
            lacked = set()  # It cannot be restored, but may have the only good copy of a file.
    return worse_files if lacking - lacked else ""
