"""Signs permits for the datasets that were put at this agent, for its own users and for agents that ask."""

from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.lake.access import permits
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.catalog import Catalog, Dataset, NotFound
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.lineage import Lineage
from lidc_agent.net.name import generic
from lidc_agent.net.packet import parse_interest
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import SUBMIT
from lidc_agent.protocol.lake import (
    Find,
    FoundDataset,
    FoundDatasets,
    Permit,
    Read,
    Reference,
    Renew,
    Renewed,
)
from lidc_agent.protocol.request import COMPUTE, read_request
from lidc_agent.protocol.terms import Rule
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.rpc.proofs import open_proof
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S
from lidc_agent.trust.signed import verify_manifest


class PermitIssuer:
    def __init__(
        self, catalog: Catalog, withdrawals: Withdrawals, lineage: Lineage, credential: Credential, host: Host
    ) -> None:
        self.credential = credential
        self._catalog = catalog
        self._withdrawals = withdrawals
        self._lineage = lineage
        self._host = host

    async def for_own_user(self, reference: Reference, user: Principal) -> Right:
        """Raises NotFound."""
        dataset = await self._catalog.find(DataName.parse(reference.name), user)
        return self.permit(dataset, user, self.credential.principal, reference.by_app)

    def delegate(self, right: Right, reader: Principal) -> Read:
        return permits.delegate(right, reader, self.credential, self._host)

    def permit(self, dataset: Dataset, user: Principal, agent: Principal, by_app: bool = False) -> Right:
        me = self.credential.principal
        whole, access = dataset.whole.manifest, dataset.whole.access
        label = DataName(whole.name.org, whole.path).short[:200]
        rules = [Rule(access.require, name=label)] if access.require else []
        if by_app and not access.public:
            # Otherwise a cluster could have private data sent to it, by naming that as an app's default.
            orgs = ",".join(org.name for org in (me.org, *access.orgs[:50]))
            message = "The app names this dataset, so it goes only to orgs that it is shared with"
            rules.append(Rule(f'stringListMember(TARGET.Org, "{orgs}")', name=label, message=message))
        inner = dataset.manifest.path[len(whole.path) + 1 :]
        until = None if agent == me else int(self._host.now()) + permits.PERMIT_S
        permit = Permit(
            me,
            dataset.signed,
            user,
            agent,
            until,
            whole.digest if inner else b"",
            inner,
            tuple(rules),
            self._lineage.require_of(whole.path),
            self._withdrawals.tag(whole.path),
            self._withdrawals.latest,
        )
        return Right(permits.sign(permit, self.credential, self._host), permit, dataset.manifest)


class PermitServer:
    """Answers other agents that ask for a permit on behalf of one of their users."""

    def __init__(
        self, rpc: Rpc, view: View, catalog: Catalog, issuer: PermitIssuer, holders: Holders, host: Host
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._catalog = catalog
        self._issuer = issuer
        self._holders = holders
        self._host = host
        rpc.serve(lake.FIND, self._find)
        rpc.serve(lake.RENEW_PERMIT, self._renew)

    async def _renew(self, asked: Asked[Renew]) -> Renewed:
        user = _user_of(asked.by, asked.body.user)
        manifest = verify_manifest(asked.body.manifest, self._issuer.credential.identity)
        try:
            dataset = await self._catalog.find(manifest.name, user)
        except NotFound:
            return Renewed()
        # Her signed request was shown to get the last permit, so renewing that permit needs no new request.
        with suppress(LidcError):
            last = permits.check_permit(asked.body.permit, self._view.keyring, self._host.now())
            given = last.origin, last.permit.user, last.permit.agent, last.manifest.name
            if given == (self._rpc.me, user, asked.by, manifest.name):
                return Renewed(True, self._issuer.permit(dataset, user, asked.by).wire)
        return Renewed(True)

    async def _find(self, asked: Asked[Find]) -> FoundDatasets:
        user = _user_of(asked.by, asked.body.user)
        kept = []
        named = self._named(asked.body.proof, user, asked.by) if asked.body.proof else set()
        for reference in asked.body.references:
            try:
                dataset = await self._catalog.find(
                    DataName.parse(reference.name), user, reference.name in named
                )
            except NotFound:
                kept.append(FoundDataset())
            else:
                right = self._issuer.permit(dataset, user, asked.by, reference.by_app)
                kept.append(FoundDataset(right.wire, self._holders.told(right)))
        return FoundDatasets(tuple(kept))

    def _named(self, proof: Proof, user: Principal, agent: Principal) -> set[str]:
        """The datasets that the user named in her signed request to that agent."""
        keyring = self._view.keyring
        now = self._host.now()
        name = parse_interest(proof.interest).name
        if name[: len(COMPUTE)] == COMPUTE:
            signer, interest, submission = open_proof(proof, SUBMIT.request, COMPUTE, keyring, now)
            params = read_request(name, submission).params if submission.home in ("", agent.uid) else {}
            names = {value for values in params.values() for value in values}
            signed_at = submission.expires_at and submission.expires_at - WINDOW_S
            # The request may be old, because its job may have been waiting for us to come back.
            longest_s = permits.PERMIT_S
        else:
            signer, interest, opened = open_proof(proof, lake.OPEN.request, call_prefix(agent), keyring, now)
            names = {opened.name} if name[-2] in generic(lake.OPEN.verb, lake.PIN.verb) else set()
            signed_at, longest_s = None, 2 * WINDOW_S
        assert interest.signature
        age_s = now - (signed_at or interest.signature.time_s or 0)
        if signer.principal != user or not -2 * WINDOW_S <= age_s <= longest_s:
            raise Untrusted(f"the request is too old, or was not signed by {user}")
        return names


def _user_of(agent: Principal, user: Principal) -> Principal:
    if (user.org, user.role) != (agent.org, "user"):
        raise Untrusted(f"{agent} can ask only for its own org's users")
    return user
