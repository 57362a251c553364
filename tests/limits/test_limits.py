"""A real agent, pushed past each limit by a member. It refuses, stays small, and goes on running jobs."""

import asyncio
import resource
import socket
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from lidc_agent import Client, LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.net.address import split_address
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Scope
from lidc_agent.net.forwarder import MAX_PENDING_PER_FACE, MAX_PENDING_PER_PARTY
from lidc_agent.net.name import generic
from lidc_agent.net.packet import MAX_PACKET_BYTES, Interest, Nack, Reason, unsigned_interest
from lidc_agent.net.sockets import MAX_HANDSHAKES, TlsNetwork
from lidc_agent.overlay.links import MAX_FACES_PER_LANE
from lidc_agent.overlay.listener import MAX_COMMAND_LINKS_PER_ORG, MAX_STRANGERS
from lidc_agent.overlay.records import Record, introduce
from lidc_agent.overlay.view import MAX_INTRODUCED_PER_ORG
from lidc_agent.protocol import gossip
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Org
from lidc_agent.rpc.caller import Caller, call_prefix
from lidc_agent.rpc.handshake import greet
from lidc_agent.rpc.transfers import Transfers
from tests.processes import SHELL_APP, Sites, eventually

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc"),
    pytest.mark.timeout(120),
    pytest.mark.xdist_group("limits"),
]
# Threads' stacks and arenas take address space that is never touched, so the peak of what is resident is checked too.
ADDRESS_SPACE_BYTES, RESIDENT_KIB = 3 * 2**30, 300 * 2**10


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """`m` is a member whose agent is not running: the tests use its key."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files[0], min(files[1], 4096)), files[1]))
    with Sites(tmp_path_factory.mktemp("limits")) as sites:
        b, m = sites.org("b", apps={"sh.toml": SHELL_APP}, start=False), sites.org("m", apps={}, start=False)
        b.start(afresh=True)  # Its memory is measured, and it needs our limit on files.
        resource.prlimit(b.process.pid, resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES,) * 2)
        m.lidc("join", b.lidc("invite").stdout.strip())
        yield b, m
    resource.setrlimit(resource.RLIMIT_NOFILE, files)


@pytest.fixture
def b(overlay):
    yield overlay[0]
    runs_a_job(overlay[0])
    status = Path(f"/proc/{overlay[0].process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < RESIDENT_KIB


def runs_a_job(site):
    with Client(site.dir) as client:
        assert client.wait(client.submit("sh", {"script": "true"})).state == "Completed"


class Member:
    def __init__(self, site, to):
        self.host, self.me, self._address = Host(), Folder(site.dir).keystore.credential("agent"), to.address
        self.endpoint, self._network = Endpoint(self.host), TlsNetwork()
        self.agent = Folder(to.dir).keystore.identity("agent")
        transfers = Transfers(self.endpoint, self.me.principal, self.host)
        self._caller = Caller(self.endpoint, transfers, self.me, self.host)

    async def greet(self):
        return await greet(self._network, self.endpoint, self._address, self.host)

    async def link(self, lane="command"):
        greeted = await self.greet()
        await greeted.link(self.me, lane)
        greeted.face.scope, greeted.face.wide = Scope.PEER, lane != "control"
        self.endpoint.forwarder.fib.add((), greeted.face)
        return greeted.face

    async def call(self, call, request):
        return await self._caller.call(self.agent, call, request, timeout_s=30)


@pytest.fixture
def as_member(overlay, b):
    def run(scenario):
        async def main():
            member = Member(overlay[1], b)
            try:
                await scenario(member)
            finally:
                await member.endpoint.close()

        asyncio.run(main())

    return run


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_an_interest_larger_than_a_packet_closes_even_a_wide_link(as_member):
    async def scenario(m):
        face = await m.link()
        face.send(unsigned_interest(generic("x"), bytes(MAX_PACKET_BYTES)))
        await until(lambda: face.closed)

    as_member(scenario)


def test_a_request_over_its_size_is_refused_with_the_limit(as_member):
    async def scenario(m):
        await m.link()
        with pytest.raises(LidcError, match="over the limit of 2MiB"):
            await m.call(replace(gossip.PUSH, request_bytes=2**30), gossip.Records((bytes(2**18),) * 200))

    as_member(scenario)


def test_an_expression_that_is_too_long_deep_or_costly_starts_nothing(b):
    costly = "size(" + 'replaceAll(".", ' * 12 + '"x"' + f', "{"y" * 64}")' * 12 + ") > 0"
    with Client(b.dir) as client:
        for text, cause in (("1+" * 3000 + "1", r"4,?096"), ("(" * 500 + "1" + ")" * 500, "64")):
            with pytest.raises(LidcError, match=cause):
                client.submit("sh", {"script": "true"}, require=text)
        job = client.submit("sh", {"script": "true"}, require=costly)
        eventually(lambda: "--require says no" in client.status(job).reason)
        assert client.cancel(job).attempts == 0


def test_handshakes_that_never_end_make_way_for_a_member(b, as_member):
    def is_closed(connection):
        with suppress(BlockingIOError):
            return connection.recv(1, socket.MSG_DONTWAIT) == b""

    async def scenario(m):
        await m.link()
        assert sum(not is_closed(connection) for connection in idle) <= MAX_HANDSHAKES

    with ExitStack() as stack:
        address = split_address(b.address)
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(6 * MAX_HANDSHAKES)]
        as_member(scenario)


def test_connections_that_prove_nothing_make_way_for_a_member(as_member):
    async def scenario(m):
        idle = [(await m.greet()).face for _ in range(MAX_STRANGERS + 32)]
        await m.link()
        await m.call(gossip.PROBE, Nothing())
        assert sum(not face.closed for face in idle) <= MAX_STRANGERS

    as_member(scenario)


def test_an_orgs_connections_are_bounded(as_member):
    async def scenario(m):
        links = [await m.link("control") for _ in range(10)]
        await until(lambda: sum(not face.closed for face in links) == MAX_FACES_PER_LANE)
        for _ in range(MAX_COMMAND_LINKS_PER_ORG):
            await m.link()
        with pytest.raises(LidcError, match=f"m already has {MAX_COMMAND_LINKS_PER_ORG} programs connected"):
            await m.link()

    as_member(scenario)


@asynccontextmanager
async def flooding(faces, prefix):
    """Yields the answers. Each face keeps 200 Interests under way."""
    answers = []

    def ask(face, number):
        face.send(Interest(prefix + generic(f"{id(face)}-{number}")))

    def answered(face, packet, token):
        answers.append(packet)
        ask(face, f"after-{len(answers)}")

    for face in faces:
        face.on_packet = answered
        for number in range(200):
            ask(face, number)
    yield answers
    for face in faces:
        face.close()


def test_jobs_run_during_a_flood_of_calls_over_many_connections(b, as_member):
    async def scenario(m):
        faces = [await m.link() for _ in range(50)]
        async with flooding(faces, call_prefix(m.agent.principal)) as answers:
            await until(lambda: len(answers) > 2000)
            await asyncio.to_thread(runs_a_job, b)

    as_member(scenario)


def test_pending_interests_are_bounded_for_an_org_however_many_connections_it_has(b, as_member):
    async def scenario(m):
        faces, nacked = [await m.link() for _ in range(8)], []
        each = MAX_PENDING_PER_FACE[Scope.USER]
        silent = await m.link("control")
        silent.on_packet = lambda *_: None
        for face in faces:
            face.on_packet = lambda face, packet, token: nacked.append(packet)
            for number in range(each):
                name = m.me.principal.prefix + generic(f"{id(face)}-{number}", "x" * 4000)
                face.send(Interest(name, lifetime_ms=30_000))
        await until(lambda: len(nacked) >= len(faces) * each - MAX_PENDING_PER_PARTY)
        assert {(type(packet), packet.reason) for packet in nacked} == {(Nack, Reason.CONGESTION)}
        await asyncio.to_thread(runs_a_job, b)

    as_member(scenario)


def test_a_member_introduces_only_so_many(as_member):
    async def scenario(m):
        await m.link()
        orgs = [Org(f"o{n}", f"sha256:{n:064x}") for n in range(MAX_INTRODUCED_PER_ORG + 256)]
        wires = [introduce(m.me, org, m.host.now()) for org in orgs]
        for start in range(0, len(wires), 256):
            await m.call(gossip.PUSH, gossip.Records(tuple(wires[start : start + 256])))
        kept = {}
        while records := (await m.call(gossip.SYNC, gossip.Known(kept))).records:
            kept |= {record.key: record.version for record in map(Record, records)}
        # It has also introduced its inviter.
        assert sum(Record(wire).key in kept for wire in wires) == MAX_INTRODUCED_PER_ORG - 1

    as_member(scenario)
