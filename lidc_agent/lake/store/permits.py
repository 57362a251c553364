"""The table of the latest permit that each of our users was given for each name."""

from collections.abc import Mapping

from lidc_agent.host.storage import Database
from lidc_agent.lake.access.permits import Right, right_of
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Reference


class PermitStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, rights: Mapping[Reference, Right]) -> None:
        """Each is saved under the name that was asked for, and under the versioned name that it resolved to."""
        with self._database.transaction():
            for reference, right in rights.items():
                user, until = right.permit.user, right.permit.until or 0
                for key in {_key(reference), _key(reference, right.manifest.name)}:
                    row = user.uid, key, right.wire, until, right.origin.uid
                    self._database.execute("REPLACE INTO permits VALUES (?, ?, ?, ?, ?)", *row)

    def latest(self, reference: Reference, user: Principal) -> Right | None:
        query = "SELECT wire FROM permits WHERE user = ? AND name = ?"
        wire = self._database.value(query, user.uid, _key(reference))
        return right_of(wire) if wire else None

    def remove(self, reference: Reference, user: Principal) -> None:
        """Also removes the permits for each of its versions; '>' is the character after '='."""
        self._database.execute(
            "DELETE FROM permits WHERE user = ?1 AND (name = ?2 OR name > ?2 || '/v=' AND name < ?2 || '/v>')",
            user.uid,
            _key(reference),
        )

    def has_any_of(self, origin: Principal) -> bool:
        return bool(self._database.value("SELECT 1 FROM permits WHERE keeper = ?", origin.uid))

    def remove_expired(self, now: float) -> None:
        self._database.execute("DELETE FROM permits WHERE until < ?", now)


def _key(reference: Reference, name: DataName | None = None) -> str:
    return f"{reference.by_app:d}{name or DataName.parse(reference.name)}"
