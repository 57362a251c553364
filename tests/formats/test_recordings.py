"""What each release stored must open whole in this one."""

import asyncio
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import restore
from lidc_agent.client import datasets
from lidc_agent.folder.layout import Folder
from lidc_agent.host.audit import Audit
from lidc_agent.host.storage import Storage
from simulator.world import Machine
from tests.formats.archive import unpack
from tests.lake.scenes import REF
from tests.scenes import ONE_SLOT

RECORDINGS = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=RECORDINGS, ids=lambda path: path.name)
def archive(request):
    return request.param


@pytest.fixture
def recording(archive, tmp_path):
    unpack(archive, tmp_path / "world")
    return tmp_path / "world"


def test_there_is_a_recording():
    assert RECORDINGS


@pytest.mark.parametrize("source", ["folder", "backup"])
async def test_agents_take_up_their_folders(world, archive, recording, tmp_path, source):
    facts = json.loads((recording / "facts.json").read_text())
    await asyncio.sleep(60)
    a, b, eve = Machine(world, "a"), Machine(world, "b", ONE_SLOT), Machine(world, "eve")
    if source == "backup":
        shutil.rmtree(a.root)
        restore.stage_restore(a.folder, recording / "backup.tar")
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
    [failed] = await client.jobs(app="work", state="Failed", since=ended["failed"].submitted_at)
    assert failed == ended["failed"]
    assert failed.submitted_at <= failed.started_at <= failed.ended_at
    [retry] = await client.retry(failed.id[7:15], cpu=1)
    assert (await client.wait(retry, timeout=300)).exit_code == failed.exit_code
    # Nothing says which program made a result that the first release cached, so it is made once more.
    params = {"text": "a result", "input": f"lake:{REF.short}"}
    cached = [(await client.wait(await client.submit("work", params))).cached for _ in "12"]
    assert cached == [archive.name != "v1.tar.xz", True]
    assert (await eve.client().wait(await eve.client().submit("work"))).state == "Completed"
    with pytest.raises(LidcError, match="revoked"):
        await Machine(world, "gone").client().submit("work")


async def test_an_upgrade_logs_no_edit_of_a_policy(world, recording):
    def policy_entries():
        with closing(machine.folder.database()) as database:
            return [entry for entry in Audit(database, machine.host).entries(0) if entry.event == "policy"]

    await asyncio.sleep(60)
    machine = Machine(world, "b", ONE_SLOT)
    before = policy_entries()
    await machine.start()
    assert before and policy_entries() == before


def test_a_migrated_database_is_like_a_new_one(recording, tmp_path):
    def schema(database):
        with closing(database):
            return sorted(row[0] or "" for row in database.execute("SELECT sql FROM sqlite_schema"))

    assert schema(Folder(recording / "a").database()) == schema(Storage().database(tmp_path / "new.db"))
