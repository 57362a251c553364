"""The newcomer's side of an invitation. It needs no running agent: what it learns goes to the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Network, Scope
from lidc_agent.net.management import NfdClient
from lidc_agent.overlay.gossip import MAX_SYNC_ROUNDS, batch, known_to
from lidc_agent.overlay.records import introduce
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import sealed_prefix
from lidc_agent.protocol.gossip import BUCKETS, PUSH, SYNC
from lidc_agent.protocol.identity import Role
from lidc_agent.protocol.links import JOIN, Join
from lidc_agent.protocol.versions import PROTOCOL_VERSION
from lidc_agent.rpc.caller import Caller
from lidc_agent.rpc.handshake import Greeted, greet
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.chain import Credential, verify_chain
from lidc_agent.trust.invitations import InvitationToken
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.keystore import Keystore


@asynccontextmanager
async def inviter(token: InvitationToken, network: Network, host: Host) -> AsyncIterator[Greeted]:
    """Connect to the agent that made the token, and to no other."""
    endpoint, causes = Endpoint(host), []
    try:
        for address in token.addresses:
            try:
                greeted = await greet(network, endpoint, address, host)
            except LidcError as error:
                causes.append(str(error))
                continue
            if not token.agent_key or sha256(greeted.listener.key.der).digest() == token.agent_key:
                yield greeted
                return
            causes.append(f"{address} is {greeted.listener.principal}, which did not make this token")
        raise Unreachable(
            f"cannot reach the agent that made the token ({'; '.join(causes)}); "
            "it must be running, and reachable from here"
        )
    finally:
        await endpoint.close()


async def redeem(token: InvitationToken, greeted: Greeted, keystore: Keystore, user: str, host: Host) -> None:
    """Spend the token. A cluster or a user gets its certificates."""
    key = keystore.ensure_key("user" if token.kind == "user" else "agent", host)
    cluster = token.kind == "cluster"
    welcome = await greeted.ask(
        JOIN,
        Join(
            PROTOCOL_VERSION,
            token.secret,
            key.public.der,
            greeted.proof(key),
            certs=keystore.identity("agent").certs if token.kind == "org" else (),
            user=user if cluster else None,
            user_key=keystore.ensure_key("user", host).public.der if cluster else b"",
            issuer_key=keystore.ensure_key("issuer", host).public.der if cluster else b"",
        ),
    )
    roles: tuple[Role, ...] = ("issuer", "user", "agent")
    for role in roles if token.kind != "org" else ():
        if certificate := getattr(welcome, role):
            certs = certificate, *welcome.above[role == "issuer" :]
            issued = verify_chain(certs)
            if (
                issued.principal.org != greeted.listener.principal.org
                or issued.key.der != keystore.key(role).public.der
            ):
                raise Untrusted(f"{greeted.listener.principal} certified a key that is not ours")
            keystore.save_chain(role, certs)


async def exchange_records(greeted: Greeted, me: Credential, store: RecordStore, host: Host) -> None:
    """Introduce the inviter's org in turn, and trade all that the two sides know."""
    view = View(me.principal, host)
    store.set_left(False)
    ours = store.load(view, host.now())
    if greeted.listener.principal.org != view.org:
        ours += view.accept_all(
            [introduce(me, greeted.listener.principal.org, host.now(), in_return=True)], host.now()
        )
        store.save(ours)
        store.flush()
    await greeted.link(me, "command")
    greeted.face.scope = Scope.PEER
    greeted.endpoint.forwarder.fib.add((), greeted.face)
    if greeted.face.foreign:  # The inviter comes here for what does not fit in one packet.
        await NfdClient(greeted.endpoint, me, host).command(
            greeted.face, "register", sealed_prefix(me.principal)
        )
    caller = Caller(greeted.endpoint, Transfers(greeted.endpoint, me.principal, host), me, host)
    for _ in range(MAX_SYNC_ROUNDS):
        answer = await caller.call(greeted.listener, SYNC, known_to(view, range(BUCKETS - 1)))
        news = view.accept_all(answer.records, host.now())
        store.save(news)
        store.flush()
        if not (answer.more and news):
            break
    await caller.call(greeted.listener, PUSH, batch(ours))
