"""The table of copies that our users have pinned here, of datasets whose origin is another agent."""

from dataclasses import dataclass

from lidc_agent.host.storage import Database
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.store.contents import ContentStore
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.signed import unverified


@dataclass(frozen=True)
class Pinned:
    user: Principal
    origin: Principal
    signed_manifest: bytes

    @property
    def manifest(self) -> Manifest:
        return unverified(self.signed_manifest, Manifest)


class PinStore:
    def __init__(self, database: Database, contents: ContentStore) -> None:
        self._database = database
        self._contents = contents

    def all(self, user: Principal | None = None) -> list[Pinned]:
        rows = self._database.execute(
            "SELECT pin.user, authority, manifest FROM pinned_copies AS pin JOIN contents ON id = content "
            "WHERE pin.user = coalesce(?, pin.user) ORDER BY name",
            user and user.uid,
        )
        return [
            Pinned(Principal.of_uid(owner), Principal.of_uid(origin), wire) for owner, origin, wire in rows
        ]

    def version(self, user: Principal, name: DataName) -> int | None:
        """The version that the user has pinned of this dataset, or of the dataset that contains it."""
        query = "SELECT manifest FROM pinned_copies WHERE user = ? AND instr(? || '/', name || '/') = 1"
        wire = self._database.value(query, user.uid, f"{name.org}/{name.path}")
        return unverified(wire, Manifest).version if wire else None

    def add(self, user: Principal, right: Right, content: int) -> None:
        name = right.manifest.name
        with self._database.transaction():
            self.remove(user, name)
            row = user.uid, f"{name.org}/{name.path}", right.permit.manifest, content
            self._database.execute("INSERT INTO pinned_copies VALUES (?, ?, ?, ?)", *row)
            self._contents.add_references(content, 1)

    def remove(self, user: Principal, name: DataName) -> Manifest | None:
        query = "DELETE FROM pinned_copies WHERE user = ? AND name = ? RETURNING manifest, content"
        with self._database.transaction():
            for wire, content in self._database.execute(
                query, user.uid, f"{name.org}/{name.path}"
            ).fetchall():
                self._contents.add_references(content, -1)
                return unverified(wire, Manifest)
        return None
