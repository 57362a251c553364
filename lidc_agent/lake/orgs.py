"""Finds the org that a user means by a label, such as `uni-a` in `lake:uni-a/ref`. Labels need not be unique."""

from collections.abc import Callable

from lidc_agent.errors import LidcError, suggestion
from lidc_agent.lake.catalog import NotFound
from lidc_agent.matching.policy import PolicySet
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org


class OrgLabels:
    def __init__(self, view: View, policies: Callable[[], PolicySet]) -> None:
        self.ours = view.org
        self._view = view
        self._policies = policies

    def find(self, label: str, partners_only: bool = False) -> Org:
        """Our own org wins, then a partner whose key is pinned, then the only member with that label."""
        members = self._view.members
        for known in ([self.ours], self._policies().partners, [] if partners_only else members):
            named = [org for org in known if org.name.lower() == label.lower()]
            if len(named) == 1:
                return named[0]
        if any(org.name.lower() == label.lower() for org in members):
            raise LidcError(f"our admin has not verified the key of {label}; `lidc allow {label}` does that")
        hint = suggestion(label, (org.name for org in members))
        raise NotFound(f"no org named {label!r} is in the overlay.{hint}".rstrip("."))
