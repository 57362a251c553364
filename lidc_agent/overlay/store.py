"""Stores gossip records across restarts. Capacities and absences change too often, and are not stored."""

from collections.abc import Iterable
from contextlib import suppress

from lidc_agent.errors import Unwritable
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.overlay.records import Record
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Absence, Capacity, Introduction, Revocation, Rotation, Succession
from lidc_agent.protocol.identity import Principal


class RecordStore:
    def __init__(self, database: Database, host: Host) -> None:
        self._audit = Audit(database, host)
        self._database = database
        self._unsaved: dict[bytes, Record] = {}

    @property
    def left(self) -> bool:
        """Whether this agent has left the overlay, and has not since joined or invited."""
        return bool(self._database.counter("left"))

    def set_left(self, left: bool, kept: Iterable[Record] = ()) -> None:
        with self._database.transaction():
            self._database.set_counter("left", left)
            if left:
                self._unsaved.clear()
                self._database.execute("DELETE FROM records")
                self._audit.record("left", "the overlay")
                for record in kept:
                    self._store(record)

    def next_boot(self, above: int = 0) -> int:
        boot = max(self._database.counter("boot"), above) + 1
        self._database.set_counter("boot", boot)
        return boot

    def save(self, records: list[Record]) -> None:
        """If the disk is full the records still take effect, and a later `save` or `flush` writes them."""
        self._unsaved |= {r.key: r for r in records if not isinstance(r.body, Capacity | Absence)}
        with suppress(Unwritable):
            self.flush()

    def flush(self) -> None:
        if self._unsaved:
            with self._database.transaction():
                for record in self._unsaved.values():
                    self._store(record)
                    self._note(record)
            self._unsaved.clear()

    def _store(self, record: Record) -> None:
        if isinstance(record.body, Revocation | Rotation):  # To the end, as in the view.
            self._database.execute("DELETE FROM records WHERE key = ?", record.key.hex())
        self._database.execute(
            "INSERT INTO records VALUES (?, ?) ON CONFLICT DO UPDATE SET wire = excluded.wire",
            record.key.hex(),
            record.wire,
        )

    def _note(self, record: Record) -> None:
        match record.body:
            case Introduction(org):
                self._audit.record("introduced", org.name, f"with the key {org.key}, by {record.origin}")
            case Revocation(role, name):
                self._audit.record("revoked", Principal(record.origin.org, role, name), f"by {record.origin}")
            case Succession(home, epoch):
                event = "restored" if home == record.origin.name else "retired"
                subject = Principal(record.origin.org, "agent", home)
                self._audit.record(event, subject, f"by {record.origin}, in epoch {epoch}")
            case Rotation():
                self._audit.record(
                    "rotated", record.origin.org.name, f"its root was replaced, by {record.origin}"
                )

    def load(self, view: View, now: float) -> list[Record]:
        """Put the stored records in a view, and return those that were news to it."""
        rows = self._database.execute("SELECT wire FROM records ORDER BY rowid").fetchall()
        return view.accept_all((wire for (wire,) in rows), now)
