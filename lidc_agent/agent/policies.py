"""Keeps an agent's policies up to date as its files are saved and as its org publishes an org policy."""

import asyncio
import logging
from contextlib import suppress

from lidc_agent.admin.keys import issuer_of
from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.admin.policies import conflicts, policy_files, policy_set_of
from lidc_agent.agent.org_policy_sync import OrgPolicySync
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.audit import Audit
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.policy import PolicyFile, PolicySet
from lidc_agent.matching.policy_digest import policy_digest
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.terms import Gate, OrgPolicy, Partner

log = logging.getLogger(__name__)

_GONE = "removed"


class Policies:
    """Call it for the policy set that is in force now."""

    def __init__(
        self, folder: Folder, view: View, audit: Audit, store: OrgPolicyStore, sync: OrgPolicySync
    ) -> None:
        self._folder = folder
        self._view = view
        self._audit = audit
        self._store = store
        self._sync = sync
        self._files = policy_files(folder)
        self._reading = asyncio.Lock()
        self._tasks = Tasks()
        self._policy_set = PolicySet(view.org, {})
        # The version of the org policy that the policy set was built from.
        self._version = -1
        # Stands in for an org policy that we know to exist but cannot trust.
        self._no_partners = OrgPolicy(0, (Partner(view.org, Gate()),))
        # The policy set and the number of members when `conflicts` was last worked out.
        self._conflicts_of: tuple[PolicySet, int] | None = None
        self.conflicts: dict[Org, str] = {}
        self.changed: Signal[PolicySet] = Signal()

    def __call__(self) -> PolicySet:
        return self._policy_set

    async def close(self) -> None:
        await self._tasks.close()

    @property
    def problems(self) -> list[str]:
        return list(self._files.problems.values())

    @property
    def warnings(self) -> list[str]:
        return [*self._files_without_effect(), *self._publisher_lost(), *self.conflicts.values()]

    async def refresh(self) -> None:
        async with self._reading:
            edited = self._files.is_edited() and await asyncio.to_thread(self._files.refresh)
            was_untrusted = self._policy_set.org_policy is self._no_partners
            if (
                edited
                or self._version != self._store.version
                or was_untrusted != self._sync.newest_is_untrusted
            ):
                self._rebuild()
        self._find_conflicts()
        for peer in self._sync.peers_with_newer(self._version):
            self._tasks.start(self._fetch(peer), peer)

    def _rebuild(self) -> None:
        org_policy = (
            self._no_partners if self._sync.newest_is_untrusted else self._store.binding(self._view.me)
        )
        self._policy_set = policy_set_of(self._view.org, self._files, org_policy)
        self._version = self._store.version
        self.changed.emit(self._policy_set)
        self._audit_files()
        self._publish_edits()

    def _audit_files(self) -> None:
        before = self._audit.latest("policy")
        now = {path.name: _described(file) for path, file in self._files.files.items()}
        for name, detail in (dict.fromkeys(before, _GONE) | now).items():
            if before.get(name) != detail:
                self._audit.record("policy", name, detail)

    def _publish_edits(self) -> None:
        """If this agent is the publisher, publish its files again once they differ and none is broken."""
        held = self._store.held
        if not (held and held.publisher == self._view.me and all(self._files.files.values())):
            return
        if self._policy_set.as_org_policy(held.org_policy.version) != held.org_policy:
            self._store.publish(self._policy_set, issuer_of(self._folder, self._view))

    def _find_conflicts(self) -> None:
        inputs = self._policy_set, len(self._view.members)
        if inputs == self._conflicts_of:
            return
        self._conflicts_of = inputs
        self.conflicts = conflicts(self._view, self._policy_set)
        for org, text in self.conflicts.items():
            if self._audit.record_change("conflict", f"{org.name} {org.key}", text):
                log.warning("%s", text)

    async def _fetch(self, peer: Principal) -> None:
        with suppress(LidcError):  # The next refresh tries again.
            if await self._sync.fetch(peer):
                await self.refresh()

    def _files_without_effect(self) -> list[str]:
        held = self._store.held
        if not (held and self._policy_set.org_policy):
            return []
        partners = {partner.org for partner in held.org_policy.partners}
        return [
            f"{path} has no effect: {file.org.name} is not among the partners that {held.publisher} has published"
            for path, file in self._files.files.items()
            if file and file.org and file.org not in partners
        ]

    def _publisher_lost(self) -> list[str]:
        advice = "run `lidc policy publish` at the agent that is to take over"
        if self._sync.newest_is_untrusted:
            return [
                f"no job passes between orgs here, as the org policy's signer is no longer trusted; {advice}"
            ]
        held = self._store.held
        if held and (cause := self._view.has_barred(held.publisher)):
            return [f"no cluster that joins from now on will take our org policy, as {cause}; {advice}"]
        return []


def _described(file: PolicyFile | None) -> str:
    """Describe a policy file for the audit log. A file gets a new entry when this text changes."""
    if file is None:
        return "has a mistake, so it lets nothing pass"
    facts = [name for name, table in (("[send]", file.send), ("[accept]", file.accept)) if table]
    facts += [f"for {file.org.key}"] if file.org else [f"blocks {key}" for key in file.blocked[:20]]
    return " ".join([*facts, f"(terms {policy_digest(file)})"])
