"""Checks a grant: it must be what the user signed, and this cluster's policy must allow the whole request."""

from collections.abc import Callable, Sequence

from lidc_agent.apps import user_command
from lidc_agent.apps.definition import App
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.lake.access.permits import Right, check_permit, checked_rules
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.offers import choose_offer
from lidc_agent.matching.rules import expression
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import SUBMIT
from lidc_agent.protocol.placement import Grant, Refusal
from lidc_agent.protocol.request import COMPUTE, MAX_INPUT_FILES, Request, job_id, read_request, request_id
from lidc_agent.rpc.proofs import open_proof
from lidc_agent.runner.attempt import Work
from lidc_agent.runner.capacity.terms import OfferedTerms
from lidc_agent.runner.inputs import Inputs
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted


def first_home(job: str, caller: Principal, view: View) -> Principal:
    """The agent that took the job from its user. Raises unless it is the caller who grants its attempts now."""
    successions = view.successions
    home = successions.home_of(job, caller.org) or caller
    if (granter := successions.granter(home)) != caller:
        raise Untrusted(f"the jobs of {home} are now those of {granter}")
    return home


class GrantCheck:
    def __init__(
        self,
        view: View,
        announcer: Announcer,
        host: Host,
        terms: OfferedTerms,
        apps: Callable[[], Sequence[App]],
        inputs: Inputs,
    ) -> None:
        self._view = view
        self._announcer = announcer
        self._host = host
        self._terms = terms
        self._apps = apps
        self._inputs = inputs

    def home_of(self, grant: Grant, granter: Principal) -> Principal:
        """The job's first home. A successor's grant carries the records that prove its succession."""
        self._announcer.learn(grant.successions)
        return first_home(grant.attempt.job, granter, self._view)

    def check_epoch(self, grant: Grant, granter: Principal, home: Principal) -> None:
        if grant.epoch < self._view.successions.charge(home).epoch:
            raise Untrusted(f"{granter} has been restored from a backup, and the grant is from before that")

    def examine(self, grant: Grant, granter: Principal, home: Principal, proof: Proof) -> Work:
        """Return the work to do, or raise the reason to decline."""
        if retirement := self._view.successions.retirement(self._view.me):
            raise LidcError(retirement)
        apps = self._apps()
        user, request, made_from = self._users_request(grant, home)
        owner = user.principal
        if request.require:
            expression(request.require, "--require")
        if sum(map(len, grant.inputs.values())) > MAX_INPUT_FILES:
            raise Untrusted("the grant has too many inputs")
        rights = {
            p: [self._right(wire, granter, owner) for wire in wires] for p, wires in grant.inputs.items()
        }
        rules = checked_rules(right for found in rights.values() for right in found)
        job = JobAd(owner, granter, request, grant.resources, grant.runtime_s, grant.groups, data=rules)
        fit = self._terms.judge(job, whole=True)
        if isinstance(fit, Refusal):
            raise LidcError(fit.reason)
        inputs = {param: [right.manifest for right in found] for param, found in rights.items()}
        offer, values = choose_offer([app.offer for app in apps], request, inputs)
        outputs = next(app.outputs for app in apps if app.offer == offer)
        if offer.runs_commands:
            outputs = user_command.outputs_of(values)
        runtime_s = grant.runtime_s or fit.default_runtime_s
        work = Work(
            owner,
            offer.name,
            offer.digest,
            outputs,
            values,
            grant.inputs,
            grant.resources,
            runtime_s,
            user.certs,
            made_from,
            proof,
            grant.part,
            request.framework,
            offer.version,
            job.nodes,
            self._terms.booking(granter.org),
            self._host.now(),
            offer.user_code,
        )
        self._inputs.check_room(work, home)
        return work

    def launches_at_once(self, work: Work) -> bool:
        """An app whose results are cached first has its installation checked, which can take a while."""
        return not work.inputs and not any(
            app.offer.cache for app in self._apps() if app.offer.digest == work.digest
        )

    def _users_request(self, grant: Grant, home: Principal) -> tuple[Identity, Request, bytes]:
        user, interest, submission = open_proof(
            grant.request, SUBMIT.request, COMPUTE, self._view.keyring, self._host.now()
        )
        assert interest.signature
        if (
            user.principal.role != "user"
            or user.principal.org != home.org
            or submission.home not in ("", home.uid)
        ):
            raise Untrusted(f"the request was not made to {home} by one of its users")
        made_from = request_id(submission, interest.signature.covered)
        if (part := grant.part) or submission.gang:
            if not (part and submission.gang and part.gang == job_id(home, user.key.der, made_from)):
                raise Untrusted("the grant is not for a part of the user's gang")
            if part.clusters[part.index : part.index + 1] != (str(self._view.me),):
                raise Untrusted("the part is another cluster's")
            made_from = part.request_id
        if grant.attempt.job != job_id(home, user.key.der, made_from):
            raise Untrusted("the job's id does not follow from the request")
        request = read_request(interest.name, submission).needing(grant.needs)
        if not request.allows(grant.resources, grant.runtime_s):
            raise Untrusted("the grant is for another size than the user asked for")
        return user, request, made_from

    def _right(self, wire: bytes, granter: Principal, owner: Principal) -> Right:
        """The input's origin must permit the user to read it, even if this cluster already has a copy."""
        right = check_permit(wire, self._view.keyring, self._host.now())
        if (right.permit.user, self._view.successions.granter(right.permit.agent)) != (owner, granter):
            raise Untrusted(f"the grant does not show that {owner} may read {right.manifest.name.short}")
        return right
