"""The dialler's side of a link: learn who listens, then prove who we are."""

from contextlib import suppress
from dataclasses import dataclass

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net.address import is_on_ndn, is_path
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Network
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, unsigned_interest
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.links import (
    HELLO,
    LINK,
    Hello,
    Lane,
    Link,
    SealedHandshake,
    Welcome,
    challenge_text,
    handshake_name,
    ndn_address,
)
from lidc_agent.protocol.versions import PROTOCOL_VERSION, upgrade_advice
from lidc_agent.rpc.caller import Incompatible, Refused
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keys import PrivateKey, Untrusted, seal, unseal


@dataclass(frozen=True)
class Greeted:
    """A connection whose far end has proven its identity. The caller decides whether it wants that one."""

    endpoint: Endpoint
    face: Face
    listener: Identity
    challenge: bytes
    # The lower of its protocol version and ours.
    version: int

    def proof(self, key: PrivateKey) -> bytes:
        return key.sign(challenge_text(self.challenge, self.listener.key.der))

    async def ask(self, name: Name, message: Model) -> Welcome:
        if self.version != PROTOCOL_VERSION:
            with suppress(LidcError):  # It refuses this, and its audit log then tells its admin to upgrade.
                await self._exchange(name, message)
            raise Incompatible(upgrade_advice(self.listener.principal, self.version))
        welcome = await self._exchange(name, message)
        if welcome.error:
            raise Refused(f"{self.listener.principal} refused: {welcome.error}")
        return welcome

    async def link(self, me: Credential, lane: Lane, introductions: tuple[bytes, ...] = ()) -> Welcome:
        return await self.ask(
            LINK, Link(PROTOCOL_VERSION, lane, me.identity.certs, self.proof(me.key), introductions)
        )

    async def _exchange(self, name: Name, message: Model) -> Welcome:
        return decode((await _ask(self.endpoint, self.face, name, message)).content, Welcome)


@dataclass(frozen=True)
class _ThroughNfd(Greeted):
    host: Host

    async def _exchange(self, name: Name, message: Model) -> Welcome:
        key, theirs, salt = PrivateKey.generate(self.host), self.listener.key, self.challenge
        sealed = seal(key.message_key(theirs, salt, b"knock"), encode(message), self.host)
        name = handshake_name(ndn_address(self.listener.principal), name)
        answer = await _ask(
            self.endpoint, self.face, name, SealedHandshake(self.version, key.public.der, salt, sealed)
        )
        return decode(unseal(key.message_key(theirs, salt, b"welcome"), answer.content), Welcome)


async def greet(network: Network, endpoint: Endpoint, address: str, host: Host) -> Greeted:
    face = await network.dial(address)
    endpoint.forwarder.attach(face)
    try:
        name, challenge = handshake_name(address, HELLO) if is_on_ndn(address) else HELLO, host.secret(16)
        answer = await _ask(endpoint, face, name, Hello(PROTOCOL_VERSION, challenge))
        listener = verify_chain((hello := decode(answer.content, Hello)).certs)
        listener.check_valid(host.now())
        if is_on_ndn(address):
            if address != ndn_address(listener.principal):
                raise Untrusted(f"{listener.principal} answered in another's name")
            listener.verify(answer.signature)
            return _ThroughNfd(endpoint, face, listener, challenge, hello.v, host)
        # A socket on this machine has no TLS. Its folder's owner says who listens, and answers are signed.
        if listener.principal.role != "agent" or not (is_path(address) or listener.key.der == face.tls_key):
            raise Untrusted(f"{address} claims to be {listener.principal}, but does not hold its key")
    except BaseException:
        face.close()
        raise
    return Greeted(endpoint, face, listener, hello.challenge, hello.v)


async def _ask(endpoint: Endpoint, face: Face, name: Name, message: Model) -> Data:
    return await endpoint.express(unsigned_interest(name, encode(message)), face)
