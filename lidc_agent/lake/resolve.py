"""Resolves a dataset's name to a permit: from our own catalog, or by asking the agents of the org in the name."""

import asyncio
from collections.abc import Sequence

from lidc_agent.errors import Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, concurrently
from lidc_agent.lake.access.issuer import PermitIssuer
from lidc_agent.lake.access.permit_cache import PermitCache
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.catalog import NotFound
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.orgs import OrgLabels
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import HOLD_S, Proof
from lidc_agent.protocol.data import JOBS, DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Find, FoundDataset, Located, Named, Reference
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted

# How long to wait for other agents. It is short because the user's own call is waiting.
FIND_S = 3.0
TOLD_HOLDERS = 4


class OriginUnreachable(Unreachable):
    """An agent that is, or may be, the dataset's origin does not answer. A job can wait for it to come back."""


Answers = dict[Reference, Right | OriginUnreachable]


class Resolver:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        issuer: PermitIssuer,
        holders: Holders,
        cache: PermitCache,
        orgs: OrgLabels,
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._issuer = issuer
        self._holders = holders
        self._cache = cache
        self._orgs = orgs
        self._tasks = Tasks()
        rpc.serve(lake.OPEN, self._open)

    async def close(self) -> None:
        await self._tasks.close()

    async def right(self, reference: Reference, user: Principal, proof: Proof | None) -> Right:
        found = (await self.rights([reference], user, proof))[reference]
        if isinstance(found, OriginUnreachable):
            raise found
        return found

    async def rights(self, references: Sequence[Reference], user: Principal, proof: Proof | None) -> Answers:
        """`proof` is the user's call that names them. Raises if one is not there, or not for this user."""
        found: Answers = {}
        elsewhere: dict[str, list[Reference]] = {}
        for reference in dict.fromkeys(references):
            name = DataName.parse(reference.name)
            try:
                found[reference] = await self._issuer.for_own_user(reference, user)
            except NotFound:
                elsewhere.setdefault(name.org, []).append(reference)
        for more in await asyncio.gather(
            *(self._ask_org(org, rest, user, proof) for org, rest in elsewhere.items())
        ):
            found |= more
        return found

    async def _open(self, asked: Asked[Named]) -> Located:
        """Give a user's program what it needs to download a dataset, and open routes to the nearest holders."""
        right = await self.right(Reference(asked.body.name), asked.by, asked.proof)
        nearest = self._holders.nearest(right.origin, self._holders.of(right))
        holders = [
            peer for place, peer in enumerate(nearest) if place < TOLD_HOLDERS - 1 or peer == right.origin
        ]
        for holder in holders:
            self._tasks.start(self._rpc.reach(holder), holder)
        if holders:
            self._rpc.expect(holders[0], right.manifest.size_bytes)
            await self._tasks.join(holders[0], HOLD_S)
        origin, *others = (self._view.clusters[peer].identity.certs for peer in (right.origin, *holders))
        return Located(self._issuer.delegate(right, asked.by), origin, tuple(others))

    async def _ask_org(
        self, label: str, references: list[Reference], user: Principal, proof: Proof | None
    ) -> Answers:
        org, view = self._orgs.find(label), self._view
        if org.name != label:
            raise NotFound(f"in the name of a dataset, {label} is written {org.name}")
        origins = [
            peer for peer in view.clusters if peer.org == org and peer != view.me and not view.has_gone(peer)
        ]
        found: dict[Reference, Right] = {}
        silent = set(origins)

        async def ask(origin: Principal) -> None:
            # The user's request also holds the job's other parameters, so first ask another org without it.
            for shown in (proof,) if org == view.org or proof is None else (None, proof):
                if rest := tuple(reference for reference in references if reference not in found):
                    answer = await self._rpc.call(origin, lake.FIND, Find(rest, user, shown))
                    for reference, kept in zip(rest, answer.kept, strict=False):
                        if kept.permit and reference not in found:
                            found[reference] = self._verified(kept, reference, origin, user)
            silent.discard(origin)

        async with concurrently(map(ask, filter(view.is_usable, origins))) as asking:
            pending, until = set(asking), monotonic() + FIND_S
            while pending and len(found) < len(references) and monotonic() < until:
                _, pending = await asyncio.wait(
                    pending, timeout=until - monotonic() + 0.001, return_when=asyncio.FIRST_COMPLETED
                )

        self._cache.add(found)
        return {r: found.get(r) or self._without_answer(r, user, silent) for r in references}

    def _verified(
        self, kept: FoundDataset, reference: Reference, origin: Principal, user: Principal
    ) -> Right:
        right = self._cache.verify(kept.permit)
        given = right.origin, right.permit.user, right.permit.agent
        if given != (origin, user, self._rpc.me) or not DataName.parse(reference.name).covers(
            right.manifest.name
        ):
            raise Untrusted(f"{origin} answered with a permit for something else")
        for holder in kept.holders:
            self._holders.note(origin, right.manifest.digest, holder)
        return right

    def _without_answer(
        self, reference: Reference, user: Principal, silent: set[Principal]
    ) -> Right | OriginUnreachable:
        """Decide what to do when no agent gave a permit. Raises unless the origin may be one that did not answer."""
        name, last = DataName.parse(reference.name), self._cache.latest(reference, user)
        if last and last.origin not in silent:
            self._cache.forget(reference, user)
            raise _missing(reference, user)
        if (fallback := self._cache.fallback(reference, user)) and fallback.origin in silent:
            return fallback
        if not silent:
            raise _missing(reference, user)
        if last is None:
            told = f"{_label(reference)} was not found, but {min(map(str, silent))} does not answer"
            # An unknown name in the user's own org is more likely a typo, so the job is refused and does not wait.
            if name.org == user.org.name:
                raise Unreachable(told)
            return OriginUnreachable(told)
        told = f"{last.origin}, which keeps {_label(reference)}, does not answer"
        if not self._cache.is_valid(last):
            return OriginUnreachable(f"{told}, and only it can say whether {user} may still read that")
        return OriginUnreachable(
            f"{told}, so which version is the newest cannot be known. "
            f"The newest that was found is version {last.manifest.version}; to use it, write {last.manifest.name.short}"
        )


def _label(reference: Reference) -> str:
    return DataName.parse(reference.name).short + (" (which the app names)" if reference.by_app else "")


def _missing(reference: Reference, user: Principal) -> NotFound:
    name, missing = DataName.parse(reference.name), f"{_label(reference)} is not in the lake"
    if name.path.startswith(f"{JOBS}/"):
        return NotFound(
            f"{missing}: a job's files may have expired or been removed, or dropped as damaged, "
            f"or {user} may not read it"
        )
    return NotFound(f"{missing}, or {user} may not read it; `lidc data ls` lists yours")
