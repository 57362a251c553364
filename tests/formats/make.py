"""Records this version's formats, as `python -m tests.formats.make NAME`. A released recording is never made again.

The keys in it follow from a seed, and are of no org that exists.
"""

import asyncio
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from lidc_agent.admin import backups, keys
from lidc_agent.client.jobs import queries
from simulator.backend import APP
from simulator.world import simulate
from tests.lake.scenes import REF, share, stored
from tests.scenes import ONE_SLOT, history, invited, pair, settled

PARAMS = {
    "completed": {"text": "a result", "input": f"lake:{REF.short}"},
    "failed": {"exit": 3},
    "cancelled": {"seconds": 100},
    "running": {"seconds": 20, "text": "ran"},
    "waiting": {"text": "waited"},
}


async def populate(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    spare = await invited(world, a, "cluster", "spare")
    for app in spare.folder.apps.iterdir():
        app.unlink()
    await spare.start()
    await invited(world, a, "user", "eve")
    await invited(world, a, "user", "gone")
    keys.revoke_user(a.folder, "gone", a.host)
    (b.folder.apps / "work.toml").write_text(APP.replace("[params]", "cache = true\n[params]"))
    await b.allow("a", '[send]\n[accept]\napps = ["work"]\nquota = { cpu = 4 }')
    await a.reload()
    content, client, jobs = await stored(a, 3000), a.client(), {}
    await share(a, "b")
    for name, params in PARAMS.items():
        jobs[name] = job = await settled(client, await client.submit("work", params, lease="5m"))
        if name == "cancelled":
            await client.cancel(job)
    await anext(client.logs(jobs["running"]))
    await history(a, jobs["waiting"])
    await queries.all_jobs(a.session())
    await client.fetch(jobs["completed"], world.root.parent / "out")
    await asyncio.sleep(1)
    backups.back_up(a.folder, world.root / "backup.tar")
    facts = {"jobs": {name: job.id for name, job in jobs.items()}, "dataset": content.hex()}
    (world.root / "facts.json").write_text(json.dumps(facts))


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        simulate(populate, Path(scratch, "world"))
        with tarfile.open(Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz") as tar:
            tar.add(Path(scratch, "world"), "", filter=anonymous)
