"""The policies in force at an agent: its files as they are saved, and its org's charter as it is published."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from lidc_agent.admin.keys import issuer_of
from lidc_agent.admin.org_policy import Charters
from lidc_agent.admin.policies import book_of, conflicts, policy_files
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.policy import Book, Written
from lidc_agent.overlay.service import Overlay
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.terms import ORG_POLICY, Gate, OrgPolicy, Partner, SignedOrgPolicy
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted

log = logging.getLogger(__name__)

_GONE = "removed"


class Policies:
    def __init__(self, folder: Folder, overlay: Overlay, database: Database) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.charters = Charters(database, overlay.host)
        self._folder = folder
        self._overlay = overlay
        self._files = policy_files(folder)
        self._reading = asyncio.Lock()
        self._tasks = Tasks()
        self._book = Book(overlay.me.org, {})
        self._version = -1
        self._siblings: tuple[int, list[Cluster]] = -1, []
        self._compared: object = None
        # The version of a charter that another of our agents holds and whose signer no longer counts.
        self._untrusted = 0
        self._no_partners = OrgPolicy(0, (Partner(overlay.me.org, Gate()),))
        self.conflicts: dict[Org, str] = {}
        overlay.rpc.serve(ORG_POLICY, self._asked)

    def __call__(self) -> Book:
        return self._book

    async def close(self) -> None:
        await self._tasks.close()

    @property
    def problems(self) -> list[str]:
        return list(self._files.problems.values())

    @property
    def warnings(self) -> list[str]:
        idle = [
            f"{path} has no effect: {file.org.name} is not among the partners that {held.publisher} has published"
            for path, file in self._files.files.items()
            if (held := self.charters.held) and self._book.charter and file and file.org
            if file.org not in (partner.org for partner in held.charter.partners)
        ]
        return [*idle, *self._orphaned(), *self.conflicts.values()]

    def _orphaned(self) -> list[str]:
        held, advice = self.charters.held, "run `lidc policy publish` at the agent that is to take over"
        if self._untrusted > self.charters.version:
            return [f"no job passes between orgs here, as the charter's signer no longer counts; {advice}"]
        if held and (cause := self._overlay.view.has_barred(held.publisher)):
            return [f"no cluster that joins from now on will take our charter, as {cause}; {advice}"]
        return []

    async def refresh(self) -> None:
        overlay = self._overlay
        async with self._reading:
            edited = self._files.is_edited() and await asyncio.to_thread(self._files.refresh)
            unbound = self._untrusted > self.charters.version
            if (
                edited
                or self._version != self.charters.version
                or unbound != (self._book.charter is self._no_partners)
            ):
                charter = self._no_partners if unbound else self.charters.binding(overlay.me)
                self._book = book_of(overlay.me.org, self._files, charter)
                self._version = self.charters.version
                overlay.block(self._book.blocked)
                self.on_change()
                self._audit_files()
                self._publish_edits()
        if self._compared != (compared := (self._book, len(overlay.view.members))):
            self._compared, self.conflicts = compared, conflicts(overlay.view, self._book)
            for org, text in self.conflicts.items():
                if overlay.audit.record_change("conflict", f"{org.name} {org.key}", text):
                    log.warning("%s", text)
        ours = self._siblings
        if ours[0] != overlay.view.profiles_taken:
            found = [
                c
                for peer, c in overlay.view.clusters.items()
                if peer.org == overlay.me.org and c.profile.org_policy_version
            ]
            ours = self._siblings = overlay.view.profiles_taken, found
        for cluster in ours[1]:
            peer = cluster.principal
            if cluster.profile.org_policy_version > max(self._version, self._untrusted) and cluster.usable:
                self._tasks.start(self._fetch(peer), peer)

    def _publish_edits(self) -> None:
        held = self.charters.held
        mine = held and held.publisher == self._overlay.me and all(self._files.files.values())
        if held and mine and self._book.as_charter(held.charter.version) != held.charter:
            self.charters.publish(self._book, issuer_of(self._folder, self._overlay.view))

    def _audit_files(self) -> None:
        audit, before = self._overlay.audit, self._overlay.audit.latest("policy")
        now = {path.name: _described(file) for path, file in self._files.files.items()}
        for name, detail in (dict.fromkeys(before, _GONE) | now).items():
            if before.get(name) != detail:
                audit.record("policy", name, detail)

    async def _fetch(self, peer: Principal) -> None:
        overlay = self._overlay
        with suppress(LidcError):  # The next look tries again.
            wire = (await overlay.rpc.call(peer, ORG_POLICY, Nothing())).wire
            try:
                signer, charter = signed.verify(wire, OrgPolicy, overlay.view.keyring, overlay.host.now())
            except Untrusted:
                self._untrusted = signed.unverified(wire, OrgPolicy).version
                return
            if signer.principal.org == overlay.me.org and charter.version > self.charters.version:
                self.charters.keep(wire)
                await self.refresh()

    async def _asked(self, asked: Asked[Nothing]) -> SignedOrgPolicy:
        return SignedOrgPolicy(held.wire if (held := self.charters.held) else b"")


def _described(file: Written | None) -> str:
    if file is None:
        return "has a mistake, so it lets nothing pass"
    facts = ["[send]"] * bool(file.send) + ["[accept]"] * bool(file.accept)
    facts += [f"for {file.org.key}"] if file.org else [f"blocks {key}" for key in file.blocked[:20]]
    return " ".join([*facts, f"(terms {sha256(repr(file).encode()).hexdigest()[:12]})"])
