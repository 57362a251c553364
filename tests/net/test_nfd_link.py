"""The agent's own link to NFD, against a listener that plays NFD."""

import asyncio

import pytest

from lidc_agent.host.clock import Host
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.management import NfdClient, response
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Interest, make_data, unwrap
from lidc_agent.net.sockets import dial_plain
from tests.interop.forwarders import packets
from tests.lab.namespaces import sh
from tests.orgs import make_org

ELSEWHERE = "10.199.0.1"


def test_a_bad_packet_is_dropped_and_the_link_stays():
    good = Interest(generic("after"), b"1234")

    async def receive():
        received = asyncio.Queue()

        def forward(reader, writer):
            writer.write(b"\x05\x04\x07\x09ab" + b"\x63\x01x" + good.wire)
            writer.close()

        async with await asyncio.start_server(forward, "127.0.0.1", 0) as server:
            face = await dial_plain(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            face.on_packet = lambda face, packet, token: received.put_nowait(packet)
            face.on_close.append(lambda face: received.put_nowait("closed"))
            return [await received.get(), await received.get()]

    assert asyncio.run(receive()) == [good, "closed"]


@pytest.mark.parametrize(("address", "scope"), [("127.0.0.1", "localhost"), (ELSEWHERE, "localhop")])
def test_an_nfd_on_another_machine_gets_its_commands_under_localhop(in_lab, tmp_path, address, scope):
    sh("ip", "address", "replace", f"{ELSEWHERE}/32", "dev", "lo")
    commands = []

    async def accept(reader, writer):
        name = unwrap(await anext(packets(reader)))[0].name
        commands.append(name[:4])
        writer.write(make_data(name, response(200, "OK", generic("lab"), 256)).wire)
        writer.close()

    async def register():
        async with await asyncio.start_server(accept, address, 0) as server:
            face = await dial_plain(f"{address}:{server.sockets[0].getsockname()[1]}")
            endpoint = Endpoint(host := Host())
            endpoint.forwarder.attach(face)
            signer = make_org(tmp_path, "a").credential("agent")
            await NfdClient(endpoint, signer, host).command(face, "register", generic("lab"))
            await endpoint.close()

    asyncio.run(register())
    assert commands == [generic(scope, "nfd", "rib", "register")]
