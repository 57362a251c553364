"""Makes a call: signs and seals the request, then verifies and opens the answer."""

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.host.clock import Host
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name, generic
from lidc_agent.net.packet import signed_interest
from lidc_agent.protocol.calls import A, Call, Envelope, Payload, Q
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.protocol.versions import PROTOCOL_VERSION, upgrade_advice
from lidc_agent.rpc import payloads
from lidc_agent.rpc.proofs import sign_request
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.keys import seal, unseal

TIMEOUT_S = 4.0
# The slowest path, in bytes a second, over which the callee is given time to fetch a large request.
SLOWEST_PATH = 2**19


class Refused(LidcError):
    """The callee itself said no."""


class Incompatible(Refused):
    """The other side speaks another version of the protocol."""


class UnknownVerb(Refused):
    """The callee has no such call, and did nothing. It may be of an earlier release."""


class Moved(LidcError):
    """Another agent has the answer."""

    def __init__(self, certs: Chain) -> None:
        super().__init__("the request must go to another agent")
        self.certs = certs


# By the `code` of an error. Any other code is a refusal.
_ERRORS: dict[str, type[LidcError]] = {
    "usage": UsageError,
    "again": Unreachable,
    "version": Incompatible,
    "unknown-verb": UnknownVerb,
}


def error_of(text: str, code: str) -> LidcError:
    return _ERRORS.get(code, Refused)(text)


def call_prefix(agent: Principal) -> Name:
    return agent.prefix + generic("call")


class Caller:
    def __init__(self, endpoint: Endpoint, transfers: Transfers, me: Credential, host: Host) -> None:
        self._endpoint = endpoint
        self._transfers = transfers
        self._me = me
        self._host = host
        # By callee: the certificate of ours that it has seen.
        self._knows_us: dict[Principal, Name] = {}

    async def call(
        self,
        to: Identity,
        call: Call[Q, A],
        request: Q,
        name: Name = (),
        timeout_s: float = TIMEOUT_S,
        via: Face | None = None,
    ) -> A:
        """Ask once. With `name`, the Interest has that name, and the callee's as its forwarding hint.

        A large answer is fetched `via` that face, if one is given.
        """
        body = encode(request)
        payloads.check_size(len(body), call.request_bytes)
        timeout_s += len(body) / SLOWEST_PATH
        shown = self._me.key_locator
        answer = await self._exchange(to, call.verb, body, name, timeout_s)
        if answer.code == "unknown-key":
            self._knows_us.pop(to.principal, None)
            answer = await self._exchange(to, call.verb, body, name, timeout_s)
        if answer.moved:
            raise Moved(answer.moved)
        if answer.error:
            raise error_of(answer.error, answer.code)
        self._knows_us[to.principal] = shown
        return await payloads.read(
            await payloads.unpack(answer, to.principal, self._transfers, call.reply_bytes, via), call.reply
        )

    def sign_item(self, name: Name, body: Model) -> bytes:
        return sign_request(name, body, self._me, self._host)

    async def _exchange(self, to: Identity, verb: str, body: bytes, name: Name, timeout_s: float) -> Payload:
        me, host = self._me, self._host
        salt = host.secret(16)
        certs = () if self._knows_us.get(to.principal) == me.key_locator else me.identity.certs
        inline_bytes = payloads.INLINE_BYTES if name or certs else payloads.BARE_INLINE_BYTES
        payload = payloads.pack(body, to.principal, self._transfers, inline_bytes)
        sealed = seal(me.key.message_key(to.key, salt, b"request"), encode(payload), host)
        interest = signed_interest(
            name or call_prefix(to.principal) + generic(verb),
            encode(Envelope(PROTOCOL_VERSION, certs, salt, sealed)),
            me,
            host.now(),
            host.secret(8),
        )
        hint = to.principal.prefix if name else ()
        try:
            data = await self._endpoint.express(
                replace(interest, hint=hint, lifetime_ms=int(timeout_s * 1000))
            )
            to.verify(data.signature)
            envelope = decode(data.content, Envelope)
            if envelope.v != PROTOCOL_VERSION:
                return Payload(error=upgrade_advice(to.principal, envelope.v), code="version")
            if envelope.sealed is None:
                return Payload(error=envelope.error or "the answer was not sealed", code=envelope.code)
            return decode(unseal(me.key.message_key(to.key, salt, b"answer"), envelope.sealed), Payload)
        except LidcError as error:
            # Anyone on the path can send a false answer, so one tells no more than silence does.
            raise Unreachable(f"cannot reach {to.principal}: {error}") from None
