"""Tracks who grants a home's jobs: the home itself, or the cluster of its org that took over when it was retired."""

from collections import Counter
from dataclasses import dataclass

from lidc_agent.errors import LidcError
from lidc_agent.overlay.records import Record
from lidc_agent.protocol.gossip import Succession
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.request import home_tag

MAX_PER_ORG = 1024


@dataclass(frozen=True)
class Charge:
    """Who is in charge of one home's jobs."""

    granter: Principal
    # It rises with each retirement and each restore.
    epoch: int = 0
    # The records that show it.
    wires: tuple[bytes, ...] = ()


class Successions:
    def __init__(self) -> None:
        self._next: dict[Principal, Charge] = {}
        self._by_tag: dict[tuple[Org, str], Principal] = {}
        self._counts: Counter[Org] = Counter()

    def add(self, record: Record, body: Succession) -> None:
        org = record.origin.org
        if (home := Principal(org, "agent", body.home)) not in self._next:
            if self._counts[org] >= MAX_PER_ORG:
                raise LidcError(f"{org.name} has retired {MAX_PER_ORG:,} clusters, which is the limit")
            self._counts[org] += 1
        self._next[home] = Charge(Principal(org, "agent", record.origin.name), body.epoch, (record.wire,))
        self._break_circle(home)
        self._by_tag[org, home_tag(home)] = home

    def _break_circle(self, home: Principal) -> None:
        """Partitioned clusters may retire each other. The last to sign was already retired, so its record is void."""
        circle = [home]
        while (step := self._next.get(circle[-1])) and step.granter not in circle:
            circle.append(step.granter)
        if step and step.granter == home and len(circle) > 1:
            void = max(circle, key=lambda cluster: (self._next[cluster].epoch, cluster.name))
            self._next[void] = Charge(void)

    def charge(self, home: Principal) -> Charge:
        """Follow the chain of successors, since a successor may itself have been retired."""
        found, passed = Charge(home), set()
        while (step := self._next.get(found.granter)) and found.granter not in passed:
            passed.add(found.granter)
            found = Charge(step.granter, max(found.epoch, step.epoch), found.wires + step.wires)
        return found

    def granter(self, home: Principal) -> Principal:
        return self.charge(home).granter if home in self._next else home

    def retirement(self, home: Principal) -> str:
        heir = self._next[home].granter if home in self._next else home
        return "" if heir == home else f"it was retired, and {heir} took over its jobs"

    def home_of(self, job_id: str, org: Org) -> Principal | None:
        """The home that took the job from its user, if that has been retired or restored."""
        return self._by_tag.get((org, job_id.partition("-")[0]))

    def homes_of(self, granter: Principal) -> list[Principal]:
        """The homes whose jobs it has taken over. It is among them if it was restored."""
        return [home for home in self._next if home.org == granter.org and self.granter(home) == granter]
