"""A runner whose whole folder is on a small real file system, in a mount namespace of its own."""

import asyncio
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lidc_agent.errors import Unwritable
from lidc_agent.protocol import placement
from lidc_agent.protocol.placement import Grants
from simulator.world import until
from tests.home.test_result_cache import caching
from tests.processes import SHELL_APP, eventually
from tests.requirements import need_root
from tests.scenes import pair

# Waits for a file that the test puts in its working folder.
WAIT = "until [ -e go ]; do sleep 0.05; done"


class SmallDisk:
    def __init__(self, mount_point):
        mount_point.mkdir()
        script = 'mount -t tmpfs -o size=200m,mode=700 none "$0"; echo ready; exec cat'
        command = ["unshare", "--mount", "sh", "-ec", script, mount_point]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.enter = ["nsenter", f"--mount=/proc/{self._holder.pid}/ns/mnt", f"--wd={mount_point.parent}"]
        self.seen = Path(f"/proc/{self._holder.pid}/root{mount_point}")

    def close(self):
        self._holder.communicate()

    def fill(self):
        with suppress(OSError), open(self.seen / "filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def release(self, job):
        (self.seen / f"work/{job}-1/work/go").touch()

    def jobs(self):
        return [path.name for path in (self.seen / "work").iterdir()]


@pytest.fixture
def disk(tmp_path):
    need_root("to mount a small disk")
    yield (made := SmallDisk(tmp_path / "b"))
    made.close()


@pytest.fixture
def orgs(disk, sites):
    a, b = sites.org("a", apps={}), sites.org("b", prefix=disk.enter, start=False)
    (disk.seen / "apps/sh.toml").write_text(SHELL_APP)
    sites.connect(a, b.start())
    return a, b


def running(a, script, *options):
    job = a.lidc("submit", "sh", f"script={WAIT}; {script}", *options).stdout.strip()
    eventually(lambda: a.json("status", job)["state"] == "Running")
    return job


def free_cpus(a):
    shown = re.search(r"(\d+) of 4", a.lidc("peers").stdout)
    return shown and int(shown[1])


@pytest.mark.parametrize(
    "hog",
    [
        "cat /dev/zero >big",
        "cat /dev/zero >big.out; true",
        "while :; do cat /dev/zero >>$TMPDIR/big; done 2>/dev/null",
        "cat /dev/zero",
        "exec 3>$TMPDIR/big; rm $TMPDIR/big; cat /dev/zero >&3; sleep 600",
    ],
)
def test_the_job_that_fills_the_disk_fails_and_its_neighbour_runs_once(orgs, disk, hog):
    a, _ = orgs
    within = running(a, "echo fine >n.out", "--disk", "60MiB")
    scratch = disk.seen / f"work/{within}-1/work/scratch"
    scratch.write_bytes(bytes(50 * 2**20))
    os.utime(scratch, (0, 0))  # A write just before the disk fills cannot be told from one that failed.
    job = running(a, hog, "--disk", "10MiB")
    disk.release(job)
    ended = a.json("wait", job, status=1)
    assert (ended["state"], ended["attempts"]) == ("Failed", 1)
    assert "filling the cluster's disk" in ended["reason"] and "reserved 10MiB" in ended["reason"]
    disk.release(within)
    ended = a.json("wait", within)
    assert (ended["attempts"], len(ended["outputs"])) == (1, 1)
    eventually(lambda: disk.jobs() == [])


def test_an_agent_starts_on_a_disk_that_a_job_filled_meanwhile(orgs, disk):
    a, b = orgs
    neighbour, hog = running(a, "echo fine >n.out"), running(a, "cat /dev/zero >big", "--disk", "10MiB")
    eventually((disk.seen / "state/spare-room").exists)
    b.stop()
    for job in (neighbour, hog):
        disk.release(job)
        eventually(lambda job=job: not any(process_in(disk, job)))
        ended_at = time.time()
        eventually(lambda at=ended_at: time.time() > at + 0.2)  # Their files' times must tell them apart.
    b.start()
    assert "filling the cluster's disk" in a.json("wait", hog, status=1)["reason"]
    assert a.json("wait", neighbour)["attempts"] == 1
    assert a.json("run", "sh", "script=true", "--disk", "50MiB")["state"] == "Completed"


def process_in(disk, job):
    return (p for p in psutil.process_iter(["cwd"]) if f"{job}-1" in (p.info["cwd"] or ""))


def test_a_job_whose_write_failed_through_no_fault_of_its_own_is_tried_again(orgs, disk):
    a, _ = orgs
    job = running(a, "seq 100000 >n.out; true")
    disk.fill()
    disk.release(job)
    eventually(lambda: "disk was full while it wrote" in a.lidc("why", job).stdout)
    assert a.json("status", job)["state"] == "Pending"


def test_cancel_frees_a_full_disk(orgs, disk):
    a, _ = orgs
    job = running(a, "true", "--disk", "100MiB")
    (disk.seen / f"work/{job}-1/work/scratch").write_bytes(bytes(90 * 2**20))
    disk.fill()
    a.lidc("cancel", job)
    eventually(lambda: disk.jobs() == [])


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_runner_that_cannot_write_announces_no_room_and_costs_no_attempt(orgs, disk, fault):
    a, b = orgs
    work = b.dir / "work"
    eventually(lambda: free_cpus(a) == 4)
    if fault == "full":
        disk.fill()
    else:
        subprocess.run([*disk.enter, "mount", "--bind", "-o", "ro", work, work], check=True)
    job = a.lidc("submit", "sh", "script=true", "--retries", 0).stdout.strip()
    eventually(lambda: free_cpus(a) == 0)
    waiting = a.json("status", job)
    assert (waiting["state"], waiting["attempts"]) == ("Pending", 0)
    if fault == "full":
        (disk.seen / "filler").unlink()
    else:
        subprocess.run([*disk.enter, "umount", work], check=True)
    assert a.json("wait", job)["attempts"] == 1


@pytest.mark.parametrize("demand_is_replayed", [False, True])
async def test_a_grant_that_was_declined_unwritten_never_starts_even_after_a_restart(
    world, demand_is_replayed
):
    a, b = await pair(world)
    grants, demands, call = [], [], a.agent.overlay.rpc.call

    async def noting(peer, verb, body, *more, **options):
        if isinstance(body, Grants):
            grants.append(body)
        if verb is placement.RESERVE:
            demands.append((body, *more))
        return await call(peer, verb, body, *more, **options)

    def full(step):
        if step == "write":
            raise Unwritable("the disk is full")

    a.agent.overlay.rpc.call, b.disk.on_step = noting, full
    job = await a.client().submit("work", retries=0)
    await until(lambda: any("declined" in note.text for note in a.agent.home.jobs.get(job.id).history))
    await a.client().cancel(job)
    b.disk.on_step = lambda step: None
    await b.kill()
    await b.start()
    await asyncio.sleep(5)
    if demand_is_replayed:
        assert (await call(b.agent.overlay.me, placement.RESERVE, *demands[0])).reservation
    assert (await call(b.agent.overlay.me, placement.GRANT, grants[0])).decisions[0].refusal
    assert b.backend.launches == []


async def test_a_grant_whose_acceptance_failed_at_the_sync_is_not_declined(world):
    a, b, c = await caching(world, "c")
    job = await a.client().submit("work", {"seconds": 10}, retries=0, rank='TARGET.Org == "b"')
    b.disk.fails_sync = lambda: a.agent.home.jobs[job.id].attempt is not None
    await asyncio.sleep(20)
    await b.kill()
    b.disk.mend()
    await b.start()
    assert (await a.client().wait(job, timeout=100)).state == "Completed"
    assert (len(b.backend.launches), len(c.backend.launches)) == (1, 0)
