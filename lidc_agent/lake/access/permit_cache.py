"""The latest permits that other agents gave our users, for when such an origin does not answer.

Only the origin knows which version of a dataset is the newest, and whether it has been taken back. So a stored permit
stands in only where the user has chosen the version: by its number, or by pinning a copy.
"""

from collections.abc import Mapping
from dataclasses import replace

from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.lake.access.permits import Right, right_of
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.pins import Pins
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Reference


class PermitCache:
    def __init__(self, database: Database, pins: Pins, withdrawals: Withdrawals, host: Host) -> None:
        self._database = database
        self._pins = pins
        self._withdrawals = withdrawals
        self._host = host

    def add(self, reference: Reference, right: Right) -> None:
        for name in {DataName.parse(reference.name), right.manifest.name}:
            row = (
                right.permit.user.uid,
                _key(reference, name),
                right.wire,
                right.permit.until or 0,
                right.origin.uid,
            )
            self._database.execute("REPLACE INTO permits VALUES (?, ?, ?, ?, ?)", *row)

    def add_all(self, rights: Mapping[Reference, Right]) -> None:
        if rights:
            with self._database.transaction():
                for reference, right in rights.items():
                    self.add(reference, right)

    def latest(self, reference: Reference, user: Principal) -> Right | None:
        """It may no longer be good."""
        key = _key(reference, DataName.parse(reference.name))
        wire = self._database.value("SELECT wire FROM permits WHERE user = ? AND name = ?", user.uid, key)
        return right_of(wire) if wire else None

    def is_good(self, right: Right) -> bool:
        return not (right.has_expired(self._host.now()) or self._withdrawals.voids(right))

    def stand_in(self, reference: Reference, user: Principal) -> Right | None:
        name = DataName.parse(reference.name)
        if (version := name.version or self._pins.version(user, name)) is None:
            return None
        right = self.latest(Reference(str(replace(name, version=version)), reference.by_app), user)
        return right if right and self.is_good(right) else None

    def forget(self, reference: Reference, user: Principal) -> None:
        """With those for its versions; '>' is the character after '='."""
        self._database.execute(
            "DELETE FROM permits WHERE user = ?1 AND (name = ?2 OR name > ?2 || '/v=' AND name < ?2 || '/v>')",
            user.uid,
            _key(reference, DataName.parse(reference.name)),
        )

    def has_any_of(self, origin: Principal) -> bool:
        return bool(self._database.value("SELECT 1 FROM permits WHERE keeper = ?", origin.uid))

    def tidy(self) -> None:
        self._database.execute("DELETE FROM permits WHERE until < ?", self._host.now())


def _key(reference: Reference, name: DataName) -> str:
    return f"{reference.by_app:d}{name}"
