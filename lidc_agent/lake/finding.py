"""From a dataset's name to a permit for it: from our own store, or from whichever agent of its org keeps it."""

import asyncio
from collections.abc import Callable, Sequence

from lidc_agent.channel.callee import Asked, open_proof
from lidc_agent.channel.caller import call_prefix
from lidc_agent.errors import LidcError, Unreachable, suggestion
from lidc_agent.host.clock import monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import side_by_side
from lidc_agent.lake import permits
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.permits import Right
from lidc_agent.lake.store import Dataset, NotFound, Store
from lidc_agent.matching.policy import Book
from lidc_agent.net.name import generic
from lidc_agent.net.packet import parse_interest
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.data import JOBS, DataName
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.jobs import SUBMIT
from lidc_agent.protocol.lake import Find, Found, Kept, Permit, Reference
from lidc_agent.protocol.request import COMPUTE, read_request
from lidc_agent.protocol.terms import Rule
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

# The user's own call is waiting for the answer.
FIND_S = 3.0


class Finder:
    def __init__(
        self, node: Node, store: Store, holders: Holders, database: Database, policies: Callable[[], Book]
    ) -> None:
        # For the path of a job's outputs: the --require that goes with them.
        self.require_of: Callable[[str], Rule | None] = lambda path: None
        self._node = node
        self._store = store
        self._holders = holders
        self._database = database
        self._policies = policies
        node.callee.serve(lake.FIND, self._asked)

    async def rights(
        self, references: Sequence[Reference], user: Principal, proof: Proof | None
    ) -> dict[Reference, Right]:
        """`proof` is the user's call that names them."""
        found: dict[Reference, Right] = {}
        elsewhere: dict[str, list[Reference]] = {}
        for reference in dict.fromkeys(references):
            name = DataName.parse(reference.name)
            try:
                found[reference] = self.permit(
                    await self._store.find(name, user), user, self._node.me, reference.by_app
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
            self.require_of(whole.path),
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

    def tidy(self) -> None:
        self._database.execute("DELETE FROM permits WHERE until < ?", self._node.host.now())

    async def _at(
        self, label: str, references: list[Reference], user: Principal, proof: Proof | None
    ) -> dict[Reference, Right]:
        org, view = self.org_named(label), self._node.view
        if org.name != label:
            raise NotFound(f"in the name of a dataset, {label} is written {org.name}")
        keepers = [
            peer for peer in view.clusters if peer.org == org and peer != view.me and not view.has_gone(peer)
        ]
        found: dict[Reference, Right] = {}
        silent = set(keepers)

        async def ask(keeper: Principal) -> None:
            # The request has the job's other parameters too, so another org sees it only if it must.
            for shown in (proof,) if org == view.org or proof is None else (None, proof):
                if rest := tuple(reference for reference in references if reference not in found):
                    answer = await self._node.call(keeper, lake.FIND, Find(rest, user, shown))
                    for reference, kept in zip(rest, answer.kept, strict=False):
                        if kept.permit and reference not in found:
                            found[reference] = self._taken(kept, reference, keeper, user)
            silent.discard(keeper)

        async with side_by_side(map(ask, filter(view.is_usable, keepers))) as asking:
            pending, until = set(asking), monotonic() + FIND_S
            while pending and len(found) < len(references) and monotonic() < until:
                _, pending = await asyncio.wait(
                    pending, timeout=until - monotonic() + 0.001, return_when=asyncio.FIRST_COMPLETED
                )

        with self._database.transaction():
            settled = {r: self._settled(r, found.get(r), user, silent) for r in references}
        if missing := [reference for reference, right in settled.items() if right is None]:
            raise _missing(missing[0], user, silent)
        return {reference: right for reference, right in settled.items() if right}

    def _taken(self, kept: Kept, reference: Reference, keeper: Principal, user: Principal) -> Right:
        right = permits.check_permit(kept.permit, self._node.view.keyring, self._node.host.now())
        given = right.keeper, right.permit.user, right.permit.agent
        if given != (keeper, user, self._node.me) or not DataName.parse(reference.name).covers(
            right.manifest.name
        ):
            raise Untrusted(f"{keeper} answered with a permit for something else")
        for holder in kept.holders:
            self._holders.note(keeper, right.manifest.digest, holder)
        return right

    def _settled(
        self, reference: Reference, right: Right | None, user: Principal, silent: set[Principal]
    ) -> Right | None:
        """The latest permit is kept until its keeper refuses, and stands in while that is out of touch."""
        name = DataName.parse(reference.name)
        key = user.uid, f"{reference.by_app:d}{name}"
        if right:
            for known in {name, right.manifest.name}:
                row = user.uid, f"{reference.by_app:d}{known}", right.wire, right.permit.until or 0
                self._database.execute("REPLACE INTO permits VALUES (?, ?, ?, ?)", *row)
            return right
        if wire := self._database.value("SELECT wire FROM permits WHERE user = ? AND name = ?", *key):
            right = permits.right_of(wire)
            if right.keeper in silent and not right.has_expired(self._node.host.now()):
                return right
            if right.keeper not in silent:
                # With those for its versions; '>' is the character after '='.
                self._database.execute(
                    "DELETE FROM permits WHERE user = ?1 AND (name = ?2 OR name > ?2 || '/v=' AND name < ?2 || '/v>')",
                    *key,
                )
        return None

    async def _asked(self, asked: Asked[Find]) -> Found:
        user, kept = asked.body.user, []
        if (user.org, user.role) != (asked.by.org, "user"):
            raise Untrusted(f"{asked.by} can ask only for its own org's users")
        named = self._named(asked.body.proof, user, asked.by) if asked.body.proof else set()
        for reference in asked.body.references:
            try:
                dataset = await self._store.find(
                    DataName.parse(reference.name), user, reference.name in named
                )
            except NotFound:
                kept.append(Kept())
            else:
                right = self.permit(dataset, user, asked.by, reference.by_app)
                kept.append(Kept(right.wire, self._holders.told(right)))
        return Found(tuple(kept))

    def _named(self, proof: Proof, user: Principal, agent: Principal) -> set[str]:
        """What the user has just asked that agent to read."""
        keyring = self._node.view.keyring
        now = self._node.host.now()
        name = parse_interest(proof.interest).name
        if name[: len(COMPUTE)] == COMPUTE:
            signer, interest, submission = open_proof(proof, SUBMIT, COMPUTE, keyring, now)
            params = read_request(name, submission).params if submission.home in ("", agent.uid) else {}
            names = {value for values in params.values() for value in values}
            signed_at = submission.expires_at and submission.expires_at - WINDOW_S
        else:
            signer, interest, opened = open_proof(proof, lake.OPEN, call_prefix(agent), keyring, now)
            names = {opened.name} if name[-2] in generic(lake.OPEN.verb, lake.PIN.verb) else set()
            signed_at = None
        assert interest.signature
        if (
            signer.principal != user
            or abs(now - (signed_at or interest.signature.time_s or 0)) > 2 * WINDOW_S
        ):
            raise Untrusted(f"the request is not a recent one of {user}")
        return names


def _missing(reference: Reference, user: Principal, silent: set[Principal]) -> LidcError:
    name = DataName.parse(reference.name)
    missing = f"{name.short}{', which the app names,' * reference.by_app} is not in the lake"
    if silent:
        return Unreachable(f"{missing} of a cluster that answers; {min(map(str, silent))} does not")
    if name.path.startswith(f"{JOBS}/"):
        return NotFound(
            f"{missing}: a job's files may have expired or been removed, or {user} may not read it"
        )
    return NotFound(f"{missing}, or {user} may not read it; `lidc data ls` lists yours")
