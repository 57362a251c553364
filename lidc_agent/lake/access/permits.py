"""Signs and verifies the two documents that let a reader fetch a dataset from any holder.

The dataset's origin signs a *permit* for a user and her agent. That agent signs a *delegation* of the permit for the
user's own program, or for the runner of one attempt.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net.name import generic
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Delegation, Permit, Read
from lidc_agent.protocol.request import MAX_INPUT_FILES
from lidc_agent.protocol.terms import MAX_RULES, Rule
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted

# A permit outlasts a job's wait for a cluster. A delegation need only last until a transfer has begun.
PERMIT_S, DELEGATION_S = 30 * 86400, 900


@dataclass(frozen=True)
class Right:
    """A signed permit, together with its decoded form and the manifest in it."""

    wire: bytes
    permit: Permit
    manifest: Manifest

    @property
    def origin(self) -> Principal:
        return self.permit.origin

    @property
    def digests(self) -> tuple[bytes, ...]:
        """The dataset's digest, and for a part also that of the whole. A holder of either can serve it."""
        return (self.manifest.digest, self.permit.whole) if self.permit.inner else (self.manifest.digest,)

    def has_expired(self, now: float) -> bool:
        return self.permit.until is not None and now > self.permit.until


@lru_cache(maxsize=2 * MAX_INPUT_FILES)  # Each step of a job reads all its permits.
def right_of(wire: bytes) -> Right:
    """Decode a permit without verifying it."""
    permit = signed.unverified(wire, Permit)
    return Right(wire, permit, signed.unverified(permit.manifest, Manifest))


@lru_cache(maxsize=8 * MAX_INPUT_FILES)  # Each status of a job names all its inputs.
def name_in(wire: bytes) -> str:
    """The name of the data that a permit is for."""
    return str(right_of(wire).manifest.name)


def rules_of(rights: Iterable[Right]) -> tuple[Rule, ...]:
    return tuple(dict.fromkeys(rule for right in rights for rule in right.permit.rules))


def inherited_require(rights: Iterable[Right]) -> Rule | None:
    """The --require that a job with none of its own inherits from the jobs whose outputs it reads."""
    return as_inherited([right.permit.makers_require for right in rights])


def as_inherited(requires: Iterable[Rule | None]) -> Rule | None:
    from lidc_agent.matching.rules import all_of  # Late, so that `lidc status` does without the language.

    if not (rules := [rule for rule in requires if rule]):
        return None
    makers = list(dict.fromkeys(rule.name[:40] for rule in rules))
    name = ", ".join(makers[:3]) + (" and others" if len(makers) > 3 else "")
    message = (
        f"This job inherits the --require of {name}, whose outputs it reads. "
        "To replace that, give this job its own --require"
    )
    return Rule(all_of(rule.expr for rule in rules), name=name, message=message)


def checked_rules(rights: Iterable[Right]) -> tuple[Rule, ...]:
    from lidc_agent.matching.rules import expression  # Late, so that `lidc status` does without the language.

    rights = list(rights)
    if inherited := inherited_require(rights):
        expression(inherited.expr, f"the --require of {inherited.name}")
    if len(rules := rules_of(rights)) > MAX_RULES:
        raise LidcError(f"a job may read {MAX_RULES} datasets that have constraints; put them in one folder")
    for rule in rules:
        expression(rule.expr, f"the constraint of {rule.name[:200]}")
    return rules


def sign(message: Permit | Delegation, by: Credential, host: Host) -> bytes:
    return signed.sign(by, message, generic(host.secret(8).hex()), with_certs=False)


def delegate(
    right: Right, to: Principal, by: Credential, host: Host, job: str | None = None, attempt: int = 0
) -> Read:
    delegation = Delegation(sha256(right.wire).digest(), to, int(host.now()) + DELEGATION_S, job, attempt)
    return Read(right.wire, sign(delegation, by, host))


def check_permit(wire: bytes, keyring: Keyring, now: float) -> Right:
    origin, permit = signed.verify(wire, Permit, keyring, now)
    if origin.principal != permit.origin:
        raise Untrusted(f"the permit is not signed by {permit.origin}")
    origin.check_may_sign(signed.dataset_scope(permit.manifest))
    right = Right(wire, permit, signed.verify_manifest(permit.manifest, origin))
    if right.has_expired(now):
        raise Untrusted(f"the permit to read {right.manifest.name.short} has expired")
    return right


def check_read(
    read: Read, reader: Principal, keyring: Keyring, granter: Callable[[Principal], Principal], now: float
) -> tuple[Right, Delegation | None]:
    """Check that `reader` may use the permit. `granter` maps a retired agent to the one that took over its jobs."""
    right = check_permit(read.permit, keyring, now)
    if reader == (agent := granter(right.permit.agent)):
        return right, None
    if read.delegation:
        delegator, delegation = signed.verify(read.delegation, Delegation, keyring, now)
        shown = delegator.principal, delegation.permit, delegation.reader
        if shown == (agent, sha256(read.permit).digest(), reader) and now <= delegation.until:
            return right, delegation
    raise Untrusted(f"{reader} holds no grant for that dataset")
