"""What each release stored and sent must open whole in this one."""

import asyncio
import importlib
import json
import pkgutil
import shutil
import tarfile
from contextlib import closing, suppress
from itertools import permutations
from pathlib import Path

import msgpack
import pytest

from lidc_agent import LidcError, protocol
from lidc_agent.agent import restoring
from lidc_agent.client import datasets
from lidc_agent.folder.layout import Folder
from lidc_agent.host.storage import Storage
from lidc_agent.net.name import text_of
from lidc_agent.net.packet import Data, Interest, unwrap
from lidc_agent.overlay.records import Record
from lidc_agent.protocol.calls import Call, Envelope, Parcel
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.gossip import Records
from lidc_agent.sim.world import Machine
from lidc_agent.trust.keys import Untrusted, unseal
from tests.lake.scenes import REF
from tests.scenes import ONE_SLOT

RECORDINGS = sorted(Path(__file__).parent.glob("*.tar.xz"))
MODULES = (
    importlib.import_module(m.name) for m in pkgutil.iter_modules(protocol.__path__, "lidc_agent.protocol.")
)
CALLS = {call for module in MODULES for call in vars(module).values() if isinstance(call, Call)}


@pytest.fixture(params=RECORDINGS, ids=lambda path: path.name)
def recording(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path / "world", filter="tar")
    return tmp_path / "world"


def test_there_is_a_recording():
    assert RECORDINGS


@pytest.mark.parametrize("source", ["folder", "backup"])
async def test_agents_take_up_their_folders(world, recording, tmp_path, source):
    facts = json.loads((recording / "facts.json").read_text())
    await asyncio.sleep(60)
    a, b, eve = Machine(world, "a"), Machine(world, "b", ONE_SLOT), Machine(world, "eve")
    if source == "backup":
        shutil.rmtree(a.root)
        restoring.stage_restore(a.folder, recording / "backup.tar")
    for machine in (a, b, Machine(world, "spare")):
        await machine.start()
    client, content = a.client(), bytes.fromhex(facts["dataset"])

    ended = {name: await client.wait(job, timeout=300) for name, job in facts["jobs"].items()}

    assert [job.state for job in ended.values()] == [
        "Completed",
        "Failed",
        "Cancelled",
        "Completed",
        "Completed",
    ]
    for name, result in {"completed": b"a result" + content, "running": b"ran", "waiting": b"waited"}.items():
        assert [path.read_bytes() for path in await client.fetch(ended[name], tmp_path / name)] == [result]
    assert b"".join([part async for part in client.logs(ended["failed"])]) == b"started\nended\n"
    assert [path.read_bytes() for path in await datasets.get(b.session(), REF, tmp_path / "ref")] == [content]
    # Nothing says which program made a result that the first release cached, so it is made once more.
    params = {"text": "a result", "input": f"lake:{REF.short}"}
    assert [(await client.wait(await client.submit("work", params))).cached for _ in "12"] == [False, True]
    assert (await eve.client().wait(await eve.client().submit("work"))).state == "Completed"
    with pytest.raises(LidcError, match="revoked"):
        await Machine(world, "gone").client().submit("work")


def test_a_migrated_database_is_like_a_new_one(recording, tmp_path):
    def schema(database):
        with closing(database):
            return sorted(row[0] or "" for row in database.execute("SELECT sql FROM sqlite_schema"))

    assert schema(Folder(recording / "a").database()) == schema(Storage().database(tmp_path / "new.db"))


def keeps(old, new):
    """A later version may add fields, also at the end of a record that is written as an array."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and keeps(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(old) <= len(new) and all(map(keeps, old, new))
    return old == new


def read_whole(body, model):
    message = decode(body, model)
    assert keeps(msgpack.unpackb(body), msgpack.unpackb(encode(message))), model
    return message


def opened(interest, credentials):
    envelope = read_whole(interest.parameters, Envelope)
    for caller, callee in permutations(credentials, 2):
        with suppress(Untrusted):
            caller.identity.verify(interest.signature)
            keys = [
                callee.key.message_key(caller.key.public, envelope.salt, to) for to in (b"request", b"answer")
            ]
            return caller, callee, read_whole(unseal(keys[0], envelope.sealed), Parcel), keys[1]
    return None


def test_recorded_calls_verify_and_lose_no_field(recording):
    stores = [Folder(recording / name).keystore for name in ("a", "b", "spare")]
    credentials = [store.credential(role) for store in stores for role in ("agent", "user")]
    packets = [unwrap(wire)[0] for wire in msgpack.unpackb((recording / "packets.msgpack").read_bytes())]
    answers, verbs, records = {p.name: p for p in packets if isinstance(p, Data)}, set(), set()
    for interest in (p for p in packets if isinstance(p, Interest) and p.signature and p.name in answers):
        if not (found := opened(interest, credentials)):
            continue  # To itself.
        caller, callee, request, answer_key = found
        verb = text_of(interest.name[2] if text_of(interest.name[2]) != "org" else interest.name[-2])
        role = caller.principal.role
        [call] = (c for c in CALLS if c.verb == verb and ("user" in c.caller) == (role == "user"))
        callee.identity.verify(answers[interest.name].signature)
        sealed = read_whole(answers[interest.name].content, Envelope).sealed
        answer = read_whole(unseal(answer_key, sealed), Parcel) if sealed else Parcel()
        for parcel, model in ((request, call.request), (answer, call.reply)):
            if parcel.body and isinstance(message := read_whole(parcel.body, model), Records):
                records |= {type(Record(wire).body).__name__ for wire in message.records}
        verbs.add(verb)
    assert verbs >= {
        "compute",
        "grant",
        "report",
        "collect",
        "stop",
        "status",
        "probe",
        "push",
        "copy",
        "read",
    }
    assert records >= {"Profile", "Capacity", "Revocation"}
