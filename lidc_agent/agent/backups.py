"""`lidc backup` and `lidc restore`. A backup is a tar file: the keys, settings, database and kept files of one agent.

A restore is first unpacked beside the state. One rename makes it count, and from then on any start finishes it.
"""

import io
import os
import re
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from lidc_agent.agent.keys import keep_record
from lidc_agent.agent.membership import stored_view
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder, make_private
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.lake.blobs import migrate
from lidc_agent.overlay.records import succeed
from lidc_agent.protocol.data import path_problem

FORMAT = 1
_MARK, _DATABASE, _LAKE_FORMAT = "lidc-backup", "state/agent.db", "lake/format"
_SET_UP = ("keys", "apps", "policies")
_KEPT_BLOBS = "SELECT DISTINCT blob FROM blob_uses JOIN contents ON id = content WHERE keepers"
# What this cluster has since done for others, and whom it has certified, is not the backup's to undo.
_CARRIED_OVER = ("attempts", "usage", "chains", "charter")
# Nor is a revocation. Records keep their order, in which each comes after those that it needs.
_NEWER_RECORDS = """INSERT INTO main.records SELECT * FROM present.records WHERE true ORDER BY rowid
    ON CONFLICT DO UPDATE SET wire = excluded.wire"""


def back_up(folder: Folder, target: Path) -> int:
    """Returns the number of the lake's files that were removed before they could be copied."""
    if target.exists():
        _check_replaceable(folder, target)
    gone = 0
    with tempfile.TemporaryDirectory(prefix=".lidc-", dir=target.parent) as scratch:
        snapshot, draft = Path(scratch, "agent.db"), Path(scratch, "backup.tar")
        with closing(folder.database()) as database:
            database.execute("VACUUM INTO ?", str(snapshot))
        draft.touch(0o600)
        with tarfile.open(draft, "w", dereference=True) as tar, closing(sqlite3.connect(snapshot)) as then:
            mark, text = tarfile.TarInfo(_MARK), b"%d\n" % FORMAT
            mark.size = len(text)
            tar.addfile(mark, io.BytesIO(text))
            for path in _set_up_files(folder):
                tar.add(path, str(path.relative_to(folder.root)))
            tar.add(snapshot, _DATABASE)
            if (folder.lake / "format").exists():
                tar.add(folder.lake / "format", _LAKE_FORMAT)
            for (blob,) in then.execute(_KEPT_BLOBS):
                try:
                    tar.add(folder.lake / "blobs" / blob.hex(), f"lake/blobs/{blob.hex()}")
                except FileNotFoundError:
                    gone += 1
        folder.storage.sync(draft)
        draft.replace(target)
    folder.storage.sync(target.parent)
    return gone


def stage_restore(folder: Folder, source: Path) -> bool:
    """Returns whether the folder was new, and so took the backup's keys, settings, apps and policies too."""
    fresh = not folder.settings_path.exists()
    try:
        with tarfile.open(source) as tar:
            members = {member.name: member for member in tar}
            if _MARK not in members or _DATABASE not in members:
                raise tarfile.ReadError("it lacks the agent's database")
            if _read(tar, members[_MARK]).strip() != b"%d" % FORMAT:
                raise LidcError(f"{source} is from a newer lidc-agent; upgrade this one")
            if strays := [
                name for name, member in members.items() if path_problem(name) or not member.isfile()
            ]:
                raise tarfile.ReadError(f"it holds {strays[0][:100]!r}")
            _stage(folder, tar, members, fresh)
    except (tarfile.TarError, EOFError, KeyError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise LidcError(
            f"{source} is not a whole backup of an agent ({cause}); nothing was restored"
        ) from None
    return fresh


def is_staged(folder: Folder) -> bool:
    return (folder.state / "restored").exists()


def finish_restore(folder: Folder, host: Host) -> None:
    """No agent may be using the database."""
    if not is_staged(folder):
        return
    staged, storage, now = folder.state / "restored", folder.storage, host.now()
    new, present, aside = staged / "agent.db", folder.state / "agent.db", folder.state / "agent.db.replaced"
    if new.exists():
        if present.exists():
            _carry_over(present, new, folder)
            for suffix in ("-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    os.replace(f"{present}{suffix}", f"{aside}{suffix}")
        new.replace(present)
        storage.sync(folder.state)
    migrate(folder.lake, storage)
    for blob in (folder.lake / "restored" / "blobs").glob("*"):
        blob.replace(folder.lake / "blobs" / blob.name)
    storage.sync(folder.lake / "blobs")
    view = stored_view(folder, host)
    wire = succeed(folder.keystore.credential("agent"), view.me, view.successions.charge(view.me).epoch, now)
    if not view.successions.retirement(view.me):
        keep_record(folder, view, wire, host)
    with closing(folder.database()) as database, database.transaction():
        _forget_what_may_have_changed(database, view.successions.charge(view.me).epoch, now)
    shutil.rmtree(folder.lake / "restored", ignore_errors=True)
    shutil.rmtree(staged)
    storage.sync(folder.state)


def _forget_what_may_have_changed(database: Database, epoch: int, now: float) -> None:
    database.execute("DELETE FROM invitations")
    database.execute("DELETE FROM tokens")
    database.execute("UPDATE contents SET whole = 0 WHERE NOT keepers")
    # Announcements are ordered by the boot counter, and there have been fewer starts than seconds.
    boot = max(database.counter("boot"), int(now))
    counters = {"epoch": epoch, "restored at": int(1000 * now), "instance": 0, "boot": boot}
    for name, value in (counters | {"restoring": 1, "strays": 1}).items():
        database.set_counter(name, value)


def _carry_over(present: Path, new: Path, folder: Folder) -> None:
    """From a database that can still be read."""
    with closing(folder.storage.database(new)) as database, suppress(LidcError, sqlite3.DatabaseError):
        folder.storage.database(present).close()
        database.execute("ATTACH ? AS present", str(present))
        with database.transaction():
            for table in _CARRIED_OVER:
                database.execute(f"REPLACE INTO main.{table} SELECT * FROM present.{table}")
            database.execute(_NEWER_RECORDS)


def _stage(folder: Folder, tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo], fresh: bool) -> None:
    if fresh:
        make_private(folder.root)
    with tempfile.TemporaryDirectory(prefix=".lidc-", dir=folder.root) as scratch:
        theirs = Folder(scratch, folder.storage)
        for name in (name for name in members if name.partition("/")[0] in (*_SET_UP, "lidc.toml")):
            _unpack(tar, members[name], theirs.root / name, folder)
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
        places = (theirs if fresh else folder).settings.folders
        state, lake = (folder.root / Path(place).expanduser() for place in (places.state, places.lake))
        if fresh and not state.is_relative_to(folder.root) and (state / "agent.db").exists():
            raise LidcError(
                f"the backup's settings put its state in {state}, which holds an agent's; "
                "restore in that agent's own folder, or if that is lost, move the state away first"
            )
        for place in (state, lake):
            make_private(place)
        for leftover in (state / "restored", state / "restoring", lake / "restored"):
            shutil.rmtree(leftover, ignore_errors=True)
        (lake / "restored" / "blobs").mkdir(mode=0o700, parents=True)
        for name in (name for name in members if re.fullmatch("lake/(format|blobs/[0-9a-f]{64})", name)):
            _unpack(tar, members[name], lake / "restored" / name.removeprefix("lake/"), folder)
        migrate(lake / "restored", folder.storage)
        folder.storage.sync(lake / "restored" / "blobs")
        _unpack(tar, members[_DATABASE], state / "restoring" / "agent.db", folder)
        if not _is_sound(state / "restoring" / "agent.db"):
            for leftover in (state / "restoring", lake / "restored"):
                shutil.rmtree(leftover)
            raise tarfile.ReadError("its database is damaged")
        folder.storage.database(state / "restoring" / "agent.db").close()
        (state / "restoring").replace(state / "restored")
        folder.storage.sync(state)
        if fresh:
            _move_set_up(theirs, folder)


def _is_sound(database: Path) -> bool:
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(database)) as connection:
        return bool(connection.execute("PRAGMA integrity_check").fetchone() == ("ok",))
    return False


def _move_set_up(theirs: Folder, folder: Folder) -> None:
    """The settings go last, so that a restore which was cut off can be run again."""
    for name in _SET_UP:
        (folder.root / name).mkdir(mode=0o700 if name == "keys" else 0o755, exist_ok=True)
        for path in (theirs.root / name).glob("*"):
            path.replace(folder.root / name / path.name)
        folder.storage.sync(folder.root / name)
    theirs.settings_path.replace(folder.settings_path)
    folder.storage.sync(folder.root)


def _unpack(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, folder: Folder) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    content = tar.extractfile(member)
    assert content
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o755), "wb") as file:
        shutil.copyfileobj(content, file, 2**20)
    folder.storage.sync(path)


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return content.read(100) if (content := tar.extractfile(member)) else b""


def _check_replaceable(folder: Folder, path: Path) -> None:
    """Only by a newer backup of the same agent: another's may hold the last copy of its keys."""
    key, what = folder.keystore.key_path("agent"), "is not a backup"
    ours, name = key.read_bytes(), str(key.relative_to(folder.root))
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path) as tar:
        if (first := tar.next()) and first.name == _MARK:
            theirs = next((tar.extractfile(member) for member in tar if member.name == name), None)
            if theirs and theirs.read(len(ours) + 1) == ours:
                return
            what = "is the backup of another agent" if theirs else "is not a whole backup"
    raise LidcError(f"{path} exists and {what}; choose another name")


def _set_up_files(folder: Folder) -> Iterator[Path]:
    yield folder.settings_path
    for name in _SET_UP:
        yield from sorted(path for path in (folder.root / name).glob("[!.]*") if path.is_file())
