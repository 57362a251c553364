"""The records that outlast a restart: introductions and profiles. Capacity is too fleeting to keep."""

from lidc_agent.host.storage import Database
from lidc_agent.overlay.view import Record, View
from lidc_agent.protocol.gossip import Capacity


class Archive:
    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def left(self) -> bool:
        """Whether this agent has left the overlay, and has not since joined or invited."""
        return bool(self._database.counter("left"))

    def set_left(self, left: bool) -> None:
        with self._database.transaction():
            self._database.set_counter("left", left)
            if left:
                self._database.execute("DELETE FROM records")

    def next_boot(self, above: int = 0) -> int:
        boot = max(self._database.counter("boot"), above) + 1
        self._database.set_counter("boot", boot)
        return boot

    def save(self, records: list[Record]) -> None:
        if lasting := [record for record in records if not isinstance(record.body, Capacity)]:
            with self._database.transaction():
                for record in lasting:
                    self._database.execute(
                        "INSERT INTO records VALUES (?, ?) ON CONFLICT DO UPDATE SET wire = excluded.wire",
                        record.key.hex(),
                        record.wire,
                    )

    def load(self, view: View, now: float, monotonic: float = 0) -> list[Record]:
        """Put the stored records in a view, and return those that were news to it."""
        rows = self._database.execute("SELECT wire FROM records ORDER BY rowid").fetchall()
        return view.accept_all((wire for (wire,) in rows), now, monotonic)
