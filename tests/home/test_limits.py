"""Queue length, and the size of logs and outputs."""

import pytest

from lidc_agent import LidcError
from lidc_agent.home import submit
from lidc_agent.home.scheduler import decide
from lidc_agent.protocol.placement import MAX_OUTPUT_BYTES
from lidc_agent.runner import log_files
from tests.processes import SHELL_APP
from tests.requirements import need_program
from tests.scenes import pair, settled

# Sparse files: the agent must judge them by their size, and not by reading or copying them.
DATA_CAP = f"--data={2**29}"


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(submit, "MAX_UNFINISHED", "3 unfinished"), (decide, "MAX_QUEUES", "3 different")],
)
async def test_a_full_queue_refuses_until_there_is_room_also_after_a_restart(
    world, monkeypatch, module, limit, cause
):
    monkeypatch.setattr(module, limit, 3)
    a, _ = await pair(world)
    await a.allow("b", "")
    jobs = [await a.client().submit("work", cpu=cpu) for cpu in (1, 2, 3)]
    await a.kill()
    await a.start()
    with pytest.raises(LidcError, match=f"{cause} .* which is the limit"):
        await a.client().submit("work", cpu=4)
    await settled(a.client(), await a.client().cancel(jobs[0]))
    assert (await a.client().submit("work", cpu=4)).state == "Pending"


def test_outputs_over_the_limit_fail_the_job_unread(sites):
    a = sites.org("a", apps={"sh.toml": SHELL_APP}, prefix=[need_program("prlimit"), DATA_CAP])
    job = a.json("run", "sh", f"script=truncate -s {MAX_OUTPUT_BYTES + 1} big.out", status=1)
    assert (job["state"], "over the limit of 512GiB" in job["reason"]) == ("Failed", True)


async def test_a_job_whose_log_passes_the_limit_is_stopped_and_keeps_its_start(world, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 5)
    a, b = await pair(world)
    client = a.client()
    job = await client.wait(await client.submit("work", {"seconds": 1000}), timeout=10)
    assert (job.state, "for a log of over 1GiB" in job.reason, b.backend.running) == ("Failed", True, [])
    assert b"".join([part async for part in client.logs(job)]) == b"start"
