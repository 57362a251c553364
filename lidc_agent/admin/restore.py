"""`lidc restore`: replaces the agent's database with a backup's, or with an empty one.

The backup is first unpacked into a staging folder. One rename commits it, and if the restore is interrupted after
that, the agent's next start finishes it.
"""

import os
import shutil
import tarfile
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from lidc_agent.admin import backup_file, store
from lidc_agent.admin.backup_file import (
    DATABASE,
    FORMAT,
    LAKE_FORMAT,
    MARK,
    SET_UP,
    SHIPPED,
    unpack,
)
from lidc_agent.admin.keys import keep_record
from lidc_agent.admin.membership import stored_view
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder, make_private
from lidc_agent.host.clock import Host
from lidc_agent.host.database_check import DamagedDatabase, check_pages, reading
from lidc_agent.host.storage import Database
from lidc_agent.lake.blobs import is_sound_blob, migrate
from lidc_agent.overlay.records import succeed
from lidc_agent.protocol.data import path_problem

# Under the lake: the files that an empty database does not know. The agent never touches them.
SET_ASIDE = "set-aside"
# A file of this name beside the staged database says that the database is empty.
_IS_EMPTY = "empty"


@dataclass(frozen=True)
class Staged:
    """What staging a restore found."""

    # The folder was new, and so took the backup's keys, settings, apps and policies too.
    fresh: bool
    # Of the files that are damaged or missing in the backup: how many the lake has a good copy of,
    # and the datasets that the others belong to.
    kept_from_lake: int
    damaged_datasets: list[str]


def stage_restore(folder: Folder, source: Path) -> Staged:
    try:
        with tarfile.open(source) as tar:
            members = {member.name: member for member in tar}
            if MARK not in members or DATABASE not in members:
                raise tarfile.ReadError("it lacks the agent's database")
            if backup_file.read_start(tar, members[MARK]).strip() != b"%d" % FORMAT:
                raise LidcError(f"{source} is from a newer lidc-agent; upgrade this one")
            if strays := [
                name for name, member in members.items() if path_problem(name) or not member.isfile()
            ]:
                raise tarfile.ReadError(f"it holds {strays[0][:100]!r}")
            return _stage(folder, tar, members)
    except (tarfile.TarError, EOFError, KeyError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise LidcError(
            f"{source} is not a whole backup of an agent ({cause}); nothing was restored"
        ) from None


def stage_empty(folder: Folder) -> None:
    """For an admin who has no backup. Refused unless the database is damaged or lost."""
    with suppress(DamagedDatabase):
        folder.database().close()
        folder.check_pages(thorough=True)
        raise LidcError(f"{folder.database_path} is sound, so it was not replaced with an empty database")
    _clear_staging(folder.state, folder.lake)
    (folder.state / "restoring").mkdir(mode=0o700)
    (folder.state / "restoring" / _IS_EMPTY).touch()
    _commit(folder, folder.state, folder.lake)


def is_staged(folder: Folder) -> bool:
    return (folder.state / "restored").exists()


def finish_restore(folder: Folder, host: Host) -> None:
    """Move a staged restore into place, if there is one. No agent may be using the database."""
    if not is_staged(folder):
        return
    staged = folder.state / "restored"
    storage = folder.storage
    now = host.now()
    if (staged / "agent.db").exists():
        _swap_database(folder, staged / "agent.db")
    with closing(storage.database(folder.database_path)) as database:
        folder.pairing.save(database)
    migrate(folder.lake, storage)
    if (staged / _IS_EMPTY).exists():
        _move_files(folder, folder.lake / "blobs", folder.lake / SET_ASIDE)
    _move_files(folder, folder.lake / "restored" / "blobs", folder.lake / "blobs")
    for history in (staged / "shipped").glob("*"):
        _move_files(folder, history, folder.state / "shipped" / history.name)
    view = stored_view(folder, host)
    wire = succeed(folder.keystore.credential("agent"), view.me, view.successions.charge(view.me).epoch, now)
    if not view.successions.retirement(view.me):
        keep_record(folder, view, wire, host)
    with closing(folder.database()) as database, database.transaction():
        _forget_what_may_have_changed(database, view.successions.charge(view.me).epoch, now)
    shutil.rmtree(folder.lake / "restored", ignore_errors=True)
    shutil.rmtree(staged)
    storage.sync(folder.state)


def _swap_database(folder: Folder, new: Path) -> None:
    present = folder.database_path
    with closing(folder.storage.database(new)) as database:
        folder.pairing.label(database, anew=True)
        if folder.pairing.is_this_agents():
            store.copy_newer_rows(present, database, folder.keystore.identity("agent").principal)
    names = (f"agent.db.replaced{number if number > 1 else ''}" for number in count(1))
    aside = next(folder.state / name for name in names if not (folder.state / name).exists())
    # Also if the database itself is gone: SQLite would apply its write-ahead log to the new one.
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            os.replace(f"{present}{suffix}", f"{aside}{suffix}")
    folder.suspicion_path.unlink(missing_ok=True)
    new.replace(present)
    folder.storage.sync(folder.state)


def _move_files(folder: Folder, source: Path, target: Path) -> None:
    for path in source.glob("*"):
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.replace(target / path.name)
    if target.exists():
        folder.storage.sync(target)
        folder.storage.sync(target.parent)


def _forget_what_may_have_changed(database: Database, epoch: int, now: float) -> None:
    store.forget_tokens_and_cache(database)
    # Peers order announcements by the boot counter, so it must not go back. The time in seconds is always higher.
    boot = max(database.counter("boot"), int(now))
    counters = {"epoch": epoch, "restored at": int(1000 * now), "instance": 0, "boot": boot}
    for name, value in (counters | {"restoring": 1, "strays": 1}).items():
        database.set_counter(name, value)


def _stage(folder: Folder, tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo]) -> Staged:
    if fresh := not folder.settings_path.exists():
        make_private(folder.root)
    with tempfile.TemporaryDirectory(prefix=".lidc-", dir=folder.root) as scratch:
        theirs = Folder(scratch, folder.storage)
        for name in (name for name in members if name.partition("/")[0] in (*SET_UP, "lidc.toml")):
            unpack(tar, members[name], theirs.root / name, folder.storage)
        theirs.require_agent()
        backed_up = theirs.keystore.identity("agent")
        if folder.keystore.has("agent") and folder.keystore.identity("agent").key.der != backed_up.key.der:
            ours = folder.keystore.identity("agent").principal
            raise LidcError(
                f"the backup is of another agent, {backed_up.principal}, and {folder.root} is {ours}; "
                "name a new folder with --dir"
            )
        if not fresh:
            folder.require_agent()
            folder.refuse_under_older_agent()
        places = (theirs if fresh else folder).settings.folders
        state, lake = (folder.root / Path(place).expanduser() for place in (places.state, places.lake))
        if fresh and not state.is_relative_to(folder.root) and (state / "agent.db").exists():
            raise LidcError(
                f"the backup's settings put its state in {state}, which holds an agent's; "
                "restore in that agent's own folder, or if that is lost, move the state away first"
            )
        _clear_staging(state, lake)
        try:
            _unpack_state(folder, tar, members, state / "restoring")
            staged = Staged(
                fresh,
                *_unpack_lake(
                    folder, tar, members, lake, state / "restoring" / "agent.db", backed_up.principal.org.name
                ),
            )
        except (tarfile.TarError, EOFError, OSError):
            _clear_staging(state, lake)
            raise
        _commit(folder, state, lake)
        if fresh:
            _move_set_up(theirs, folder)
    return staged


def _clear_staging(state: Path, lake: Path) -> None:
    for place in (state, lake):
        make_private(place)
    for leftover in (state / "restored", state / "restoring", lake / "restored"):
        shutil.rmtree(leftover, ignore_errors=True)


def _commit(folder: Folder, state: Path, lake: Path) -> None:
    """The staged files are synced already. Their names must be too, before the rename makes the restore count."""
    folder.storage.database(state / "restoring" / "agent.db").close()
    for staging in (state / "restoring", lake / "restored"):
        for place, _, _ in os.walk(staging):
            folder.storage.sync(place)
    folder.storage.sync(lake)
    (state / "restoring").replace(state / "restored")
    folder.storage.sync(state)


def _unpack_state(
    folder: Folder, tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo], staging: Path
) -> None:
    unpack(tar, members[DATABASE], staging / "agent.db", folder.storage)
    try:
        check_pages(staging / "agent.db", thorough=True)
        with reading(staging / "agent.db") as database:
            store.check_is_an_agents(database)
    except DamagedDatabase:
        raise tarfile.ReadError("its database is damaged") from None
    for name, member in members.items():
        if name.startswith(f"{SHIPPED}/") and name.count("/") == 3:
            unpack(tar, member, path := staging / name.removeprefix("state/"), folder.storage)
            os.utime(path, (member.mtime, member.mtime))  # Their order is that of their times.


def _unpack_lake(
    folder: Folder,
    tar: tarfile.TarFile,
    members: dict[str, tarfile.TarInfo],
    lake: Path,
    database: Path,
    org: str,
) -> tuple[int, list[str]]:
    """Stage only the undamaged files, so that a damaged one cannot replace a good copy."""
    staging = lake / "restored"
    sound = set()
    (staging / "blobs").mkdir(mode=0o700, parents=True)
    if LAKE_FORMAT in members:
        unpack(tar, members[LAKE_FORMAT], staging / "format", folder.storage)
    for name, member in members.items():
        if blob := backup_file.blob_named(name):
            unpack(tar, member, path := staging / "blobs" / blob.hex(), folder.storage)
            if is_sound_blob(path):
                sound.add(blob)
            else:
                path.unlink()
    migrate(staging, folder.storage)
    with reading(database) as then:
        lacking = {blob for blob in store.kept_blobs(then) if blob not in sound}
        lost = {blob for blob in lacking if not is_sound_blob(lake / "blobs" / blob.hex())}
        return len(lacking - lost), store.datasets_using(then, lost, org)


def _move_set_up(theirs: Folder, folder: Folder) -> None:
    """The settings go last, so that a restore which was cut off can be run again."""
    for name in SET_UP:
        (folder.root / name).mkdir(mode=0o700 if name == "keys" else 0o755, exist_ok=True)
        for path in (theirs.root / name).glob("*"):
            path.replace(folder.root / name / path.name)
        folder.storage.sync(folder.root / name)
    theirs.settings_path.replace(folder.settings_path)
    folder.storage.sync(folder.root)
