"""Answers calls. Every one is checked for signature, chain, validity, replay and the caller's role."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable, Unwritable, UsageError, suggestion
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.forwarder import FIRST_HAND_HOPS
from lidc_agent.net.name import Name, text_of
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.protocol.calls import A, Call, Envelope, Payload, Proof, Q, SealedRequest
from lidc_agent.protocol.codec import Model, decode, encode, encode_plain, skipped_fields
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.request import COMPUTE, STATUS
from lidc_agent.protocol.versions import PLAIN_VERSION, PROTOCOL_VERSION, upgrade_advice
from lidc_agent.rpc import payloads
from lidc_agent.rpc.caller import Incompatible, Moved, UnknownVerb, call_prefix
from lidc_agent.rpc.proofs import EMPTY_MAP, verify_proof
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keyring import Keyring, UnknownKey
from lidc_agent.trust.keys import Untrusted, seal, unseal
from lidc_agent.trust.replay import Replayed, Replays
from lidc_agent.units import format_size

log = logging.getLogger(__name__)

MAX_CALLS_PER_S = 5000
MAX_FETCHING_BYTES_PER_ORG = 64 * 2**20
MAX_PLAIN_BYTES = 6000
_CODES = (
    (UsageError, "usage"),
    (Unreachable | Replayed | Unwritable, "again"),
    (UnknownKey, "unknown-key"),
    (UnknownVerb, "unknown-verb"),
    (Incompatible, "version"),
)


@dataclass(frozen=True)
class Asked(Generic[Q]):
    body: Q
    signer: Identity
    interest: Interest
    face: Face
    # Empty for a request that came unsealed.
    key: bytes
    large_body: bytes

    @property
    def by(self) -> Principal:
        return self.signer.principal

    @property
    def proof(self) -> Proof:
        return Proof(self.interest.wire, self.signer.certs, self.key, self.large_body)


# Returns the answer to an Interest, or None to leave that Interest to the callee.
Interceptor = Callable[[Interest, Face], Awaitable[Data | None] | None]


class Membership(Protocol):
    """Decides who may call."""

    keyring: Keyring

    def check_not_blocked(self, org: Org) -> None: ...


class Callee:
    def __init__(
        self,
        endpoint: Endpoint,
        transfers: Transfers,
        me: Credential,
        members: Membership,
        replays: Replays,
        audit: Audit,
        host: Host,
    ) -> None:
        self._endpoint = endpoint
        self._transfers = transfers
        self._me = me
        self._members = members
        self._audit = audit
        self._host = host
        self.replays = replays
        self._interceptors: list[Interceptor] = []
        self._second = 0
        self._calls: Counter[tuple[Hashable, bool]] = Counter()
        self._fetching: Counter[Org] = Counter()
        self._handlers: dict[tuple[str, str], tuple[Call[Any, Any], Callable[[Any], Awaitable[Any]]]] = {}
        self._prefixes = (COMPUTE, STATUS, call_prefix(me.principal))
        for prefix in self._prefixes:
            endpoint.serve(prefix, self._answer)

    def serve(self, call: Call[Q, A], handler: Callable[[Asked[Q]], Awaitable[A]]) -> None:
        """The handler refuses by raising LidcError, or Unreachable to have the caller try again."""
        self._handlers[call.verb, "user" if "user" in call.caller else "agent"] = call, handler

    def serve_stock_clients(self, interceptor: Interceptor) -> None:
        """Add a route that is tried before authentication, for a guest's request or one meant for another home."""
        self._interceptors.append(interceptor)

    def open_item(self, batch: Asked[Any], item: SealedRequest, call: Call[Q, A], scope: Name) -> Asked[Q]:
        """Check one request of a batch as if it had come by itself. The batch's caller must have signed it."""
        proof = Proof(item.interest, batch.signer.certs, item.key)
        signer, interest, body = verify_proof(proof, scope, self._members.keyring, self._host.now())
        if decode(interest.parameters or EMPTY_MAP, Envelope).sealed is None:
            raise Untrusted("a request in a batch must be sealed")
        payloads.check_size(len(body), call.request_bytes)
        request = decode(body, call.request)
        self._check_fields(call, body, request, sealed=True)
        return Asked(request, signer, interest, batch.face, item.key, b"")

    def refuse(self, error: LidcError, signer: Identity | None) -> Payload:
        """Return the answer that tells the caller of an error. If the caller was not trusted, audit that."""
        code = next((code for kind, code in _CODES if isinstance(error, kind)), "refused")
        if isinstance(error, Untrusted) and code == "refused":
            self._audit.refusal(signer.principal if signer else "a caller", str(error))
        return Payload(error=str(error).encode()[:4000].decode(errors="ignore"), code=code)

    async def _answer(self, interest: Interest, face: Face) -> Data | None:
        answer_key, signer, version = b"", None, PROTOCOL_VERSION
        try:
            self._check_rate(interest, face)
            for intercept in self._interceptors:
                if answering := intercept(interest, face):
                    return await answering
            envelope = decode(interest.parameters or EMPTY_MAP, Envelope)
            version = PLAIN_VERSION if envelope.sealed is None else PROTOCOL_VERSION
            signer, call, handler = self._authenticate(interest, envelope)
            key, payload = b"", Payload(interest.parameters or EMPTY_MAP)
            if envelope.sealed is not None:
                key = self._me.key.message_key(signer.key, envelope.salt, b"request")
                payload = decode(unseal(key, envelope.sealed), Payload)
                answer_key = self._me.key.message_key(signer.key, envelope.salt, b"answer")
            body = await self._fetch(payload, signer.principal, call, face)
            large_body = body if payload.ticket else b""
            request = await payloads.read(body, call.request)
            self._check_fields(call, body, request, sealed=bool(key))
            reply = await handler(Asked(request, signer, interest, face, key, large_body))
            if not answer_key:
                content = encode_plain(reply)
                payloads.check_size(len(content), MAX_PLAIN_BYTES)
                return make_data(interest.name, content, self._me)
            answer = payloads.pack(encode(reply), signer.principal, self._transfers)
        except Moved as moved:
            if not answer_key:
                return await self.pass_on(interest, verify_chain(moved.certs).principal)
            answer = Payload(moved=moved.certs)
        except LidcError as error:
            answer = self.refuse(error, signer)
        except Exception:
            log.exception("a request could not be handled")
            answer = Payload(error=f"{self._me.principal} had an internal error; see its log", code="again")
        if answer_key:
            envelope = Envelope(PROTOCOL_VERSION, sealed=seal(answer_key, encode(answer), self._host))
        else:
            envelope = Envelope(version, error=answer.error, code=answer.code)
        return make_data(interest.name, encode(envelope), self._me)

    def _check_rate(self, interest: Interest, face: Face) -> None:
        """Limit calls by link and not by signer, since verifying is costly and anyone can replay another's probe.

        What a peer relays is counted apart, so that a flood through it does not use up its own calls.
        """
        if (second := int(monotonic())) != self._second:
            self._second, self._calls = second, Counter()
        source = face.party, interest.hop_limit == FIRST_HAND_HOPS
        self._calls[source] += face.scope < Scope.LOCAL
        if self._calls[source] > MAX_CALLS_PER_S:
            raise Unreachable(
                f"{self._me.principal} takes {MAX_CALLS_PER_S:,} calls a second over one org's links, "
                "which is the limit; try again"
            )

    def _authenticate(
        self, interest: Interest, envelope: Envelope
    ) -> tuple[Identity, Call[Any, Any], Callable[[Any], Awaitable[Any]]]:
        signature, now = interest.signature, self._host.now()
        if signature is None:
            raise Untrusted("the request is not signed")
        # A stock client's unsealed request need not give a version.
        if envelope.v > PROTOCOL_VERSION or (envelope.sealed is not None and envelope.v != PROTOCOL_VERSION):
            raise Incompatible(upgrade_advice(self._me.principal, PROTOCOL_VERSION, envelope.v))
        prefix = next(prefix for prefix in self._prefixes if interest.name[: len(prefix)] == prefix)
        signer = self._members.keyring.signer(prefix, signature, envelope.certs, now)
        by = signer.principal
        self._members.check_not_blocked(by.org)
        verb = text_of(prefix[-1] if prefix in (COMPUTE, STATUS) else interest.name[len(prefix)])
        if (verb, by.role) not in self._handlers:
            if all(verb != served for served, _ in self._handlers):
                raise UnknownVerb(
                    f"{self._me.principal} does not know the request {verb[:40]!r}; "
                    "its admin may have to upgrade lidc-agent"
                )
            raise LidcError(f"{self._me.principal} takes no {verb[:40]!r} request from this {by.role}")
        call, handler = self._handlers[verb, by.role]
        if call.caller.startswith("own") and by.org != self._me.principal.org:
            hint = "; name your own agent in `home`" if envelope.sealed is None else ""
            raise Untrusted(
                f"{self._me.principal} takes this request only from its own org's {by.role}s{hint}"
            )
        if call.caller == "admin" and signer.key.der != self._me.key.public.der:
            raise Untrusted(f"only the admin of {self._me.principal} may ask that")
        if envelope.sealed is None and (by.role != "user" or prefix not in (COMPUTE, STATUS)):
            raise Untrusted("this request must be sealed")
        if call.replay == "window":
            self.replays.check(signature, by.org, now, envelope.expires_at)
        return signer, call, handler

    def _check_fields(self, call: Call[Any, Any], body: bytes, request: Model, sealed: bool) -> None:
        """Refuses a person's request that has an unknown field, since without it we would do something else.

        Agents may send each other unknown fields: they check the peer's features before they rely on one. A stock
        client may send a whole status back to wait for the next.
        """
        if "agent" in call.caller or (not sealed and call.verb == "status"):
            return
        envelope_fields = () if sealed else Envelope.__struct_encode_fields__
        for field in skipped_fields(body, request):
            if field not in envelope_fields:
                raise UsageError(
                    f"{self._me.principal} does not know the request's field {field[:64]!r}; leave it out, or ask "
                    f"its admin to upgrade lidc-agent.{suggestion(field, request.__struct_encode_fields__)}"
                )

    async def _fetch(self, payload: Payload, sender: Principal, call: Call[Any, Any], face: Face) -> bytes:
        if payload.ticket is None:
            return payload.body
        size = payload.ticket.size_bytes
        payloads.check_size(size, call.request_bytes)
        if self._fetching[sender.org] + size > MAX_FETCHING_BYTES_PER_ORG:
            raise Unreachable(
                f"{self._me.principal} is busy with other large requests from {sender.org.name}; "
                f"the limit is {format_size(MAX_FETCHING_BYTES_PER_ORG)} at once"
            )
        self._fetching[sender.org] += size
        try:
            return await payloads.unpack(payload, sender, self._transfers, size, face)
        finally:
            self._fetching[sender.org] -= size

    async def pass_on(self, interest: Interest, agent: Principal) -> Data | None:
        """A stock client cannot follow a redirection, but its unsealed Interest can be sent on as it is."""
        hops = self._endpoint.forwarder.fib.lookup(agent.prefix)
        try:
            return (
                await self._endpoint.express(replace(interest, hint=agent.prefix), hops[0].face)
                if hops
                else None
            )
        except Unreachable:
            return None
