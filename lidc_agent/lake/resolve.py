"""From a dataset's name to a permit for it: from our own catalog, or from whichever agent of its org keeps it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from lidc_agent.errors import LidcError, Unreachable, suggestion
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import concurrently
from lidc_agent.lake.access import permits
from lidc_agent.lake.access.permit_cache import PermitCache
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.catalog import Catalog, Dataset, NotFound
from lidc_agent.lake.holders import Holders
from lidc_agent.matching.policy import Book
from lidc_agent.net.name import generic
from lidc_agent.net.packet import parse_interest
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.data import JOBS, DataName
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.jobs import SUBMIT
from lidc_agent.protocol.lake import Find, Found, Kept, Permit, Reference, Renew, Renewed
from lidc_agent.protocol.request import COMPUTE, read_request
from lidc_agent.protocol.terms import Rule
from lidc_agent.rpc.callee import Asked, open_proof
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S
from lidc_agent.trust.signed import verify_manifest

# The user's own call is waiting for the answer.
FIND_S = 3.0


class OriginUnreachable(Unreachable):
    """The agent that keeps a dataset, or may keep it, does not answer. It is worth waiting for."""


Answers = dict[Reference, Right | OriginUnreachable]


class Resolver:
    def __init__(
        self,
        node: Node,
        catalog: Catalog,
        holders: Holders,
        cache: PermitCache,
        withdrawals: Withdrawals,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._catalog = catalog
        self._holders = holders
        self._cache = cache
        self._withdrawals = withdrawals
        self._policies = policies
        node.rpc.serve(lake.FIND, self._asked)
        node.rpc.serve(lake.RENEW_PERMIT, self._renew)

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
                found[reference] = self.permit(
                    await self._catalog.find(name, user), user, self._node.me, reference.by_app
                )
            except NotFound:
                elsewhere.setdefault(name.org, []).append(reference)
        for more in await asyncio.gather(
            *(self._at(org, rest, user, proof) for org, rest in elsewhere.items())
        ):
            found |= more
        return found

    def permit(self, dataset: Dataset, user: Principal, agent: Principal, by_app: bool = False) -> Right:
        node, whole, access = self._node, dataset.whole.manifest, dataset.whole.access
        label = DataName(whole.name.org, whole.path).short[:200]
        rules = [Rule(access.require, name=label)] if access.require else []
        if by_app and not access.public:
            # Otherwise a cluster could have private data sent to it, by naming that as an app's default.
            orgs = ",".join(org.name for org in (node.me.org, *access.orgs[:50]))
            message = "The app names this dataset, so it goes only to orgs that it is shared with"
            rules.append(Rule(f'stringListMember(TARGET.Org, "{orgs}")', name=label, message=message))
        inner = dataset.manifest.path[len(whole.path) + 1 :]
        until = None if agent == node.me else int(node.host.now()) + permits.PERMIT_S
        permit = Permit(
            node.me,
            dataset.signed,
            user,
            agent,
            until,
            whole.digest if inner else b"",
            inner,
            tuple(rules),
            self._catalog.lineage.require_of(whole.path),
            self._withdrawals.tag(whole.path),
            self._withdrawals.latest,
        )
        return Right(permits.sign(permit, node.credential, node.host), permit, dataset.manifest)

    def org_named(self, label: str, partners_only: bool = False) -> Org:
        """A label is ours, or the partner's whose key is pinned, or else the one member's that has it."""
        me, members = self._node.me, self._node.view.members
        for known in ([me.org], self._policies().partners, [] if partners_only else members):
            named = [org for org in known if org.name.lower() == label.lower()]
            if len(named) == 1:
                return named[0]
        if any(org.name.lower() == label.lower() for org in members):
            raise LidcError(
                f"our admin has not checked which key is {label}'s; `lidc allow {label}` does that"
            )
        hint = suggestion(label, (org.name for org in members))
        raise NotFound(f"no org named {label!r} is in the overlay.{hint}".rstrip("."))

    async def _at(
        self, label: str, references: list[Reference], user: Principal, proof: Proof | None
    ) -> Answers:
        org, view = self.org_named(label), self._node.view
        if org.name != label:
            raise NotFound(f"in the name of a dataset, {label} is written {org.name}")
        origins = [
            peer for peer in view.clusters if peer.org == org and peer != view.me and not view.has_gone(peer)
        ]
        found: dict[Reference, Right] = {}
        silent = set(origins)

        async def ask(origin: Principal) -> None:
            # The request has the job's other parameters too, so another org sees it only if it must.
            for shown in (proof,) if org == view.org or proof is None else (None, proof):
                if rest := tuple(reference for reference in references if reference not in found):
                    answer = await self._node.rpc.call(origin, lake.FIND, Find(rest, user, shown))
                    for reference, kept in zip(rest, answer.kept, strict=False):
                        if kept.permit and reference not in found:
                            found[reference] = self._taken(kept, reference, origin, user)
            silent.discard(origin)

        async with concurrently(map(ask, filter(view.is_usable, origins))) as asking:
            pending, until = set(asking), monotonic() + FIND_S
            while pending and len(found) < len(references) and monotonic() < until:
                _, pending = await asyncio.wait(
                    pending, timeout=until - monotonic() + 0.001, return_when=asyncio.FIRST_COMPLETED
                )

        self._cache.add_all(found)
        return {r: found.get(r) or self._without_answer(r, user, silent) for r in references}

    def _taken(self, kept: Kept, reference: Reference, origin: Principal, user: Principal) -> Right:
        right = permits.check_permit(kept.permit, self._node.view.keyring, self._node.host.now())
        given = right.origin, right.permit.user, right.permit.agent
        if given != (origin, user, self._node.me) or not DataName.parse(reference.name).covers(
            right.manifest.name
        ):
            raise Untrusted(f"{origin} answered with a permit for something else")
        for holder in kept.holders:
            self._holders.note(origin, right.manifest.digest, holder)
        return right

    def _without_answer(
        self, reference: Reference, user: Principal, silent: set[Principal]
    ) -> Right | OriginUnreachable:
        """No agent has given a permit. Raises unless the name's origin may be among the silent ones."""
        name, last = DataName.parse(reference.name), self._cache.latest(reference, user)
        if last and last.origin not in silent:
            self._cache.forget(reference, user)
            raise _missing(reference, user)
        if (stand_in := self._cache.stand_in(reference, user)) and stand_in.origin in silent:
            return stand_in
        if not silent:
            raise _missing(reference, user)
        if last is None:
            told = f"{_label(reference)} is not in the lake of a cluster that answers; {min(map(str, silent))} does not"
            # An unknown name of the user's own org is more likely a slip than at a cluster that is down.
            if name.org == user.org.name:
                raise Unreachable(told)
            return OriginUnreachable(told)
        told = f"{last.origin}, which keeps {_label(reference)}, does not answer"
        if not self._cache.is_good(last):
            return OriginUnreachable(f"{told}, and only it can say whether {user} may still read that")
        return OriginUnreachable(
            f"{told}, so which version is the newest cannot be known. "
            f"The one at hand is version {last.manifest.version}; to use it, write {last.manifest.name.short}"
        )

    async def _renew(self, asked: Asked[Renew]) -> Renewed:
        node, user = self._node, asked.body.user
        if (user.org, user.role) != (asked.by.org, "user"):
            raise Untrusted(f"{asked.by} can ask only for its own org's users")
        manifest = verify_manifest(asked.body.manifest, node.credential.identity)
        try:
            dataset = await self._catalog.find(manifest.name, user)
        except NotFound:
            return Renewed()
        # The user's own request was shown for her last permit, so a new one needs none.
        with suppress(LidcError):
            last = permits.check_permit(asked.body.permit, node.view.keyring, node.host.now())
            given = last.origin, last.permit.user, last.permit.agent, last.manifest.name
            if given == (node.me, user, asked.by, manifest.name):
                return Renewed(True, self.permit(dataset, user, asked.by).wire)
        return Renewed(True)

    async def _asked(self, asked: Asked[Find]) -> Found:
        user, kept = asked.body.user, []
        if (user.org, user.role) != (asked.by.org, "user"):
            raise Untrusted(f"{asked.by} can ask only for its own org's users")
        named = self._named(asked.body.proof, user, asked.by) if asked.body.proof else set()
        for reference in asked.body.references:
            try:
                dataset = await self._catalog.find(
                    DataName.parse(reference.name), user, reference.name in named
                )
            except NotFound:
                kept.append(Kept())
            else:
                right = self.permit(dataset, user, asked.by, reference.by_app)
                kept.append(Kept(right.wire, self._holders.told(right)))
        return Found(tuple(kept))

    def _named(self, proof: Proof, user: Principal, agent: Principal) -> set[str]:
        """What the user has asked that agent to read."""
        keyring = self._node.view.keyring
        now = self._node.host.now()
        name = parse_interest(proof.interest).name
        if name[: len(COMPUTE)] == COMPUTE:
            signer, interest, submission = open_proof(proof, SUBMIT, COMPUTE, keyring, now)
            params = read_request(name, submission).params if submission.home in ("", agent.uid) else {}
            names = {value for values in params.values() for value in values}
            signed_at = submission.expires_at and submission.expires_at - WINDOW_S
            # Its job may have been waiting for us to come back.
            longest_s = permits.PERMIT_S
        else:
            signer, interest, opened = open_proof(proof, lake.OPEN, call_prefix(agent), keyring, now)
            names = {opened.name} if name[-2] in generic(lake.OPEN.verb, lake.PIN.verb) else set()
            signed_at, longest_s = None, 2 * WINDOW_S
        assert interest.signature
        age_s = now - (signed_at or interest.signature.time_s or 0)
        if signer.principal != user or not -2 * WINDOW_S <= age_s <= longest_s:
            raise Untrusted(f"the request is not a recent one of {user}")
        return names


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
