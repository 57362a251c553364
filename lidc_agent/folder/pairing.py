"""Ties a folder to its one database, so that a lost database is never taken for a first start.

`state` may be on another disk than the folder, and each login node that shares the folder may have its own. So the
database holds a random id, and the folder has a record of that id and of how often the agent has started. The
database also holds a number that follows from the agent's key, which tells another agent's database from ours.
"""

import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import msgspec

from lidc_agent.errors import LidcError
from lidc_agent.folder.store import read_counters
from lidc_agent.host.database_check import DamagedDatabase, size_of
from lidc_agent.host.storage import Database, Storage

ID, OWNER = "database id", "agent key"


class Record(msgspec.Struct, frozen=True):
    """What the folder remembers about its database."""

    id: int
    boot: int
    # Where the database was last used. These two are only for messages.
    host: str
    path: str


@dataclass(frozen=True)
class Pairing:
    """Checks and records which database belongs to a folder."""

    record_path: Path
    database_path: Path
    # The first start makes this file, after the database. The first release kept no record, so it is the only sign.
    lake_format_path: Path
    agent_key: bytes
    storage: Storage

    def check(self) -> bool:
        """Raises DamagedDatabase unless the database is this folder's. Returns False if there has never been one."""
        # These two are written after the database, so reading them first is safe beside a first start.
        record = self.record()
        has_run = self.lake_format_path.exists()
        try:
            counters = self._counters()
            problem = self._problem(counters, record)
        except DamagedDatabase as error:
            if record or has_run or size_of(self.database_path):
                raise DamagedDatabase(self.database_path, error.problem, self._advice(record)) from None
            return False
        if problem and (record or has_run or counters is not None):
            raise DamagedDatabase(self.database_path, problem, self._advice(record))
        return counters is not None

    def is_this_agents(self) -> bool:
        """Whether the database has this agent's history, even if it is damaged or out of date."""
        with suppress(LidcError):
            if (counters := self._counters()) is not None:
                return counters[OWNER] == self._owner if OWNER in counters else not self.record_path.exists()
        return False

    def record(self) -> Record | None:
        try:
            return msgspec.json.decode(self.record_path.read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise LidcError(
                f"{self.record_path} is damaged; remove it, and start the agent on the machine where it last ran"
            ) from None

    def label(self, database: Database, anew: bool = False) -> None:
        """Give the database an id unless it has one. With `anew`, replace the id, so that older copies are refused."""
        if anew or not database.counter(ID):
            with database.transaction():
                if anew or not database.counter(ID):
                    database.set_counter(ID, secrets.randbits(48) + 1)
                    database.set_counter(OWNER, self._owner)

    def save(self, database: Database) -> None:
        """Record that this is the folder's database."""
        self.label(database)
        record = Record(
            database.counter(ID), database.counter("boot"), socket.gethostname(), str(self.database_path)
        )
        self.storage.write(self.record_path, msgspec.json.encode(record) + b"\n")

    @property
    def _owner(self) -> int:
        return int.from_bytes(sha256(self.agent_key).digest()[:7])

    def _counters(self) -> dict[str, int] | None:
        return read_counters(self.database_path, (ID, OWNER, "boot"))

    def _problem(self, counters: dict[str, int] | None, record: Record | None) -> str:
        if counters is None:
            return "is empty"
        if counters.get(OWNER, self._owner) != self._owner:
            return "is another agent's"
        if record and counters.get(ID) != record.id:
            return "is not the one that this folder was last used with"
        if record and counters.get("boot", 0) < record.boot:
            return "is an old copy, from before the agent's last start"
        return ""

    def _advice(self, record: Record | None) -> str:
        if record is None:
            return (
                f"An agent has used {self.lake_format_path.parent} before. If its database is on another machine "
                "or disk, work there, or stop that agent and move all of its `state` here."
            )
        if (record.host, record.path) != (socket.gethostname(), str(self.database_path)):
            return (
                f"This folder's agent last ran on {record.host}, with {record.path}. "
                "Work there, or stop it and move all of its `state` here."
            )
        if self.database_path.exists():
            return ""
        return (
            "If it is on another machine that shares this folder, or on a disk that is not mounted, use that."
        )
