"""Small python-ndn programs, and settings for them."""

import asyncio
import json

import tomlkit
from ndn.app import NDNApp
from ndn.app_support.segment_fetcher import segment_fetcher
from ndn.encoding import Name
from ndn.security import KeychainDigest
from ndn.transport.stream_face import TcpFace, UnixFace
from ndn.types import InterestNack


def configure(site, ndn, **others):
    path = site.dir / "lidc.toml"
    settings = tomlkit.parse(path.read_text()).unwrap() | {"ndn": ndn} | others
    path.write_text(tomlkit.dumps({key: value for key, value in settings.items() if value is not None}))
    return site


def run(address, program):
    """`program` gets a connected app."""

    async def main():
        host, _, port = str(address).rpartition(":")
        app = NDNApp(TcpFace(host, int(port)) if host else UnixFace(str(address)), KeychainDigest())
        found = asyncio.get_running_loop().create_future()

        async def begin():
            try:
                found.set_result(await program(app))
            except Exception as error:
                found.set_exception(error)
            app.shutdown()

        await app.main_loop(begin())
        return await found

    return asyncio.run(main())


def ask(address, name, **options):
    """The Data's content, or None for a Nack."""

    async def program(app):
        try:
            return bytes((await app.express_interest(name, **options))[2] or b"")
        except InterestNack:
            return None

    return run(address, program)


def fetch(address, name):
    async def program(app):
        return b"".join(
            [bytes(piece or b"") async for piece in segment_fetcher(app, name, must_be_fresh=False)]
        )

    return run(address, program)


def newest(address, name):
    found = ask(address, f"{name}/32=metadata", can_be_prefix=True, must_be_fresh=True)
    return found and Name.to_str(Name.from_bytes(found))


def as_the_paper(address, name, **fields):
    """What its client sends: JSON, a lifetime of one second, and no second try."""
    told = ask(
        address, name, lifetime=1000, must_be_fresh=True, app_param=json.dumps(fields).encode()
    ).decode()
    return json.loads(told) if told.startswith("{") else told
