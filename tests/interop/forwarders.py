"""NFD, where it is installed, and a small stand-in for it. Each is reached through a tap that keeps all packets."""

import asyncio
import os
import subprocess
import threading
from contextlib import suppress

from ndn.app_support import nfd_mgmt
from ndn.encoding import (
    Component,
    MetaInfo,
    Name,
    make_data,
    ndnlp_v2,
    parse_data,
    parse_interest,
    read_tl_num_from_stream,
)
from ndn.security import DigestSha256Signer

from tests.processes import eventually
from tests.requirements import need_ndn_program

CONFIG = """
log {{ default_level WARN }}
face_system {{ unix {{ path {path} }} }}
authorizations {{ authorize {{ certfile any
    privileges {{ faces
        fib
        strategy-choice }} }} }}
rib {{ localhost_security {{ trust-anchor {{ type any }} }} }}
""".replace("{{ ", "{{\n").replace(" }}", "\n}}")


class Recorded:
    def __init__(self):
        self.wire = b""

    def write(self, more):
        self.wire += more


async def packets(reader):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = Recorded()
            await read_tl_num_from_stream(reader, head)
            size = await read_tl_num_from_stream(reader, head)
            yield head.wire + await reader.readexactly(size)


def unwrapped(wire):
    """The network packet, and its link header if it has one."""
    link = ndnlp_v2.parse_lp_packet_v2(wire) if wire[0] == 100 else None
    return (bytes(link.fragment) if link else wire), link


def key(name):
    return tuple(map(bytes, name))


class StandIn:
    """Longest prefix or forwarding hint, a table of pending Interests, and a cache."""

    def __init__(self):
        self.routes, self.pending, self.cache = {}, {}, {}

    async def serve(self, reader, writer):
        async for wire in packets(reader):
            packet, link = unwrapped(wire)
            if packet[0] == 6:
                self._data(packet, keep=not (link and link.cache_policy))
            elif link and link.nack:
                for asker in self.pending.pop(key(parse_interest(packet)[0]), ()):
                    asker.write(wire)
            else:
                self._interest(packet, writer)
        self.routes = {
            prefix: [face for face in faces if face is not writer] for prefix, faces in self.routes.items()
        }

    def _interest(self, packet, writer):
        name, options, _, _ = parse_interest(packet)
        if Name.to_str(name[:3]) == "/localhost/nfd/rib":
            given = nfd_mgmt.ControlParameters.parse(Component.get_value(name[4])).cp
            faces = self.routes.setdefault(key(given.name), [])
            if Name.to_str(name[3:4]) == "/register":
                faces.insert(len(faces) if given.cost else 0, writer)
            else:
                faces.remove(writer)
            writer.write(make_data(name, MetaInfo(), b"\x65\x07\x66\x01\xc8\x67\x02OK", DigestSha256Signer()))
        elif key(name) in self.cache and not options.must_be_fresh:
            writer.write(self.cache[key(name)])
        else:
            routing = key(options.forwarding_hint[0] if options.forwarding_hint else name)
            prefixes = (routing[:end] for end in range(len(routing), 0, -1))
            if hop := next(
                (f for prefix in prefixes for f in self.routes.get(prefix, ()) if f is not writer), None
            ):
                self.pending.setdefault(key(name), set()).add(writer)
                hop.write(packet)
            else:
                writer.write(ndnlp_v2.make_network_nack(packet, 150))

    def _data(self, packet, keep):
        name = key(parse_data(packet)[0])
        if keep:
            self.cache[name] = packet
        for end in range(len(name), 0, -1):
            for asker in self.pending.pop(name[:end], ()):
                asker.write(packet)


class Forwarder:
    def __init__(self, folder, real):
        if real:
            need_ndn_program("nfd")
        self.path, self.seen = folder / "tap.sock", []
        self._inner, self._real, self._config = folder / "nfd.sock", real, folder / "nfd.conf"
        self._config.write_text(CONFIG.format(path=self._inner))

    def start(self):
        self._loop, self._writers = asyncio.new_event_loop(), []
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        if self._real:
            self._process = subprocess.Popen(
                ["nfd", "--config", self._config],
                env={"HOME": str(self.path.parent), "PATH": os.environ["PATH"]},
            )
            eventually(self._inner.exists)
        served = [(self._tap, self.path)] + [(StandIn().serve, self._inner)] * (not self._real)
        self._servers = [self._run(asyncio.start_unix_server(*server)) for server in served[::-1]]
        return self

    def stop(self):
        async def close():
            for held in (*self._servers, *self._writers):
                held.close()
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)

        self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._real:
            self._process.terminate()
            self._process.wait()
        self._inner.unlink(missing_ok=True)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _tap(self, reader, writer):
        async def copy(source, target):
            async for wire in packets(source):
                self.seen.append(wire)
                target.write(wire)
            target.close()

        inner_reader, inner_writer = await asyncio.open_unix_connection(self._inner)
        self._writers += [writer, inner_writer]
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))
