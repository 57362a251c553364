"""Slurm as a site runs it: several partitions, accounts, QOS, reservations, and a controller that can be down."""

import asyncio
import os
import shutil
import time

import pytest

from lidc_agent.backends.slurm import backend as slurm_backend
from lidc_agent.backends.slurm import batch, jobs, pending, poller
from lidc_agent.backends.slurm.commands import SlurmError
from lidc_agent.protocol.resources import Resources
from tests.backends.benches import UNTIL_RELEASED, on_slurm, slurm_bench
from tests.backends.jobs import until
from tests.processes import SHELL_APP, eventually

pytestmark = on_slurm
ALL = "main,short,big"


@pytest.fixture
def bench(slurm, tmp_path):
    return slurm_bench(tmp_path)


def listed(slurm, task, form):
    name = f"--name=lidc-{task.workspace.name}"
    return slurm.run("squeue", "--noheader", "--states=all", name, f"--format={form}").strip()


def supply_of(bench, **options):
    async def ask():
        async with bench.opened(**options) as backend:
            return backend.supply()

    return asyncio.run(ask())


def run_all(bench, tasks, **options):
    async def scenario():
        async with bench.opened(**options) as backend:
            await asyncio.gather(*map(backend.launch, tasks))
            return await asyncio.gather(*(backend.wait(t.workspace, lambda: None, print) for t in tasks))

    return [ended.outcome for ended in asyncio.run(scenario())]


def test_a_job_goes_only_to_the_partitions_that_can_run_it(slurm, bench):
    wide, long = bench.task("true", cpu=8), bench.task("true", runtime_s=30 * 3600)
    neither = bench.task("true", cpu=8, runtime_s=30 * 3600)
    assert run_all(bench, [wide, long, neither], partition=ALL) == ["succeeded", "succeeded", "withdrawn"]
    assert [listed(slurm, task, "%P") for task in (wide, long, neither)] == ["big", "main", ""]


def test_a_job_with_no_time_gets_slurms_and_so_runs_before_maintenance_or_under_a_qos(slurm, bench):
    before, under = bench.task("true"), bench.task("true")
    with slurm.maintenance("now+20hours"):
        assert run_all(bench, [before], partition=ALL) == ["succeeded"]
        assert run_all(bench, [under], partition="main", qos="low") == ["succeeded"]
    assert [listed(slurm, task, "%P %l") for task in (before, under)] == ["short 30:00", "main 10:00"]


def test_a_queued_job_is_handed_back_when_maintenance_is_planned(slurm, bench):
    slurm.fill()
    task = bench.task("touch ran", runtime_s=7200)

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.waits)
            with slurm.maintenance("now+1hour", "node"):
                return await job.end

    ended = asyncio.run(scenario())
    assert (ended.outcome, listed(slurm, task, "%T")) == ("withdrawn", "CANCELLED")


def test_the_limits_of_partitions_accounts_and_qos_are_announced(slurm, bench):
    app = bench.task("true").app
    with (
        slurm.changed("partition=big", "allowaccounts=physics", "allowaccounts=all"),
        slurm.changed("partition=main", "maxmempernode=1000", "maxmempernode=0"),
    ):
        guests = supply_of(bench, partition=f"{ALL},gone", account="guests", qos="wide")
        physics = supply_of(bench, partition=ALL, account="physics", qos="low")
    found = guests.limits.partitions(app)
    assert [{group.size.memory_mib for group in found[name].groups} for name in ("main", "short")] == [
        {1000},
        {8192},
    ]
    assert found["main"].obstacle(Resources(3, 100), 1, 60, time.time()) == "job size"
    assert found["big"].obstacle(Resources(8, 100), 1, 60, time.time()) == "closure"
    assert "big cannot be used: it does not allow the account guests" in guests.problem
    assert ("no partition gone" in guests.problem, guests.is_out_of_service, len(guests.nodes)) == (
        True,
        False,
        3,
    )
    assert {one.max_runtime_s for one in physics.limits.partitions(app).values()} == {600}
    assert physics.problem is None

    for options, words in (
        ({"qos": "staff"}, "may not use the QOS staff"),
        ({"account": "x"}, "no association"),
    ):
        refused = supply_of(bench, **options)
        assert (words in refused.problem, refused.is_out_of_service) == (True, True)


def test_a_job_that_slurm_will_never_start_ends_although_that_was_not_foreseen(slurm, bench, monkeypatch):
    monkeypatch.setattr(pending, "CERTAIN_AFTER_S", 1)
    monkeypatch.setattr(poller, "PARTITIONS_EVERY", 1000)
    task = bench.task("true")

    async def scenario():
        async with bench.opened(partition="big") as backend:
            with slurm.changed("partition=big", "allowaccounts=physics", "allowaccounts=all"):
                await backend.launch(task)
                return await backend.wait(task.workspace, lambda: None, print)

    ended = asyncio.run(scenario())
    assert (ended.outcome, "will never start" in ended.reason) == ("lost", True), ended
    assert slurm.run("squeue", "--noheader") == ""


def test_a_drained_node_is_no_capacity(slurm, bench):
    with slurm.changed("nodename=node2", "state=drain reason=test", "state=resume"):
        assert len(supply_of(bench, partition="main").nodes) == 1
    eventually(slurm.is_idle)


def test_usage_is_what_slurm_counts_also_when_squeue_has_forgotten_the_job(slurm, bench, monkeypatch):
    task = bench.task(UNTIL_RELEASED, runtime_s=60)

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.starts and listed(slurm, task, "%M") != "0:00")
            number = listed(slurm, task, "%i")
            slurm.run("scontrol", "suspend", number)
            suspended_at = time.time()
            await until(lambda: time.time() > suspended_at + 3)
            slurm.run("scontrol", "resume", number)
            (task.workspace.work / "release").touch()
            return number, await job.end

    began_at = time.time()
    number, ended = asyncio.run(scenario())
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%s")
    sacct = "sacct", "-XnP", f"--jobs={number}", "--format=State,ElapsedRaw,End"
    _, elapsed, end = eventually(lambda: (row := slurm.run(*sacct).split("|"))[0] == "COMPLETED" and row)
    assert (ended.ran_s, ended.ended_at, ended.is_billed) == (int(elapsed), int(end), True)
    assert ended.ran_s <= int(end) - began_at - 2

    async def none():
        return {}

    monkeypatch.setattr(jobs, "ours", none)
    again = bench.run(task, launch=False).exit
    assert (again, again.ran_s, again.ended_at) == (ended, ended.ran_s, ended.ended_at)


def test_a_start_is_noticed_although_the_controller_has_stopped_answering(bench, monkeypatch):
    async def silent():
        raise SlurmError("squeue timed out")

    async def scenario():
        async with bench.following(bench.task(UNTIL_RELEASED)) as job:
            monkeypatch.setattr(jobs, "ours", silent)
            await until(lambda: job.starts)
            return job.backend.supply()

    supply = asyncio.run(scenario())
    assert (supply.is_out_of_service, [(n.size.cpu, n.free.cpu) for n in supply.nodes]) == (True, [(4, 0)])


def test_calls_to_the_controller_stay_within_the_bound_however_busy_the_agent_is(
    slurm, bench, tmp_path, monkeypatch
):
    slurm.fill()
    (tmp_path / "bin").mkdir()
    for name in ("squeue", "sinfo", "scontrol"):
        script = f'#!/bin/sh\necho {name} >>{tmp_path}/calls\nexec {shutil.which(name)} "$@"\n'
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setattr(poller, "SHORTEST_PAUSE_S", 0.01)
    tasks = [bench.task("true") for _ in range(30)]

    async def scenario():
        async with bench.opened(poll="1h") as backend:
            followers = []
            for task in tasks:
                await backend.launch(task)
                followers.append(asyncio.create_task(backend.wait(task.workspace, lambda: None, print)))
                await asyncio.sleep(0.02)

    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        asyncio.run(scenario())
    calls = (tmp_path / "calls").read_text().split()
    assert 1 <= calls.count("squeue") <= poller.ROUNDS
    assert (calls.count("sinfo") <= poller.ROUNDS, calls.count("scontrol")) == (True, 3)


@pytest.fixture
def as_it_was(slurm):
    conf = (slurm.folder / "slurm.conf").read_text()
    yield
    slurm.restart_controller(lambda _: conf)
    slurm.clear()
    eventually(slurm.is_idle)


@pytest.mark.long
def test_a_controller_that_is_down_or_full_costs_no_attempt(slurm, bench, as_it_was, monkeypatch):
    monkeypatch.setattr(slurm_backend, "REST_S", 0)
    [theirs] = slurm.fill()
    queued, while_down, while_full = (bench.task("touch ran") for _ in range(3))

    async def scenario():
        async with bench.following(queued) as job:
            backend = job.backend
            await until(lambda: job.waits)
            slurm.restart_controller(None)
            await backend.launch(while_down)
            await backend.cancel(queued.workspace, unless_started=True)
            endings = [await backend.wait(while_down.workspace, lambda: None, print), await job.end]
            assert backend.supply().is_out_of_service
            slurm.restart_controller(lambda conf: conf + "MinJobAge=0\n")
            await until(lambda: listed(slurm, queued, "%T") == "CANCELLED")
            count = len(slurm.run("squeue", "--noheader", "--states=all").splitlines())
            slurm.restart_controller(lambda conf: conf + f"MaxJobCount={count}\n")
            await until(lambda: not backend.supply().is_out_of_service)
            await backend.launch(while_full)
            return [*endings, await backend.wait(while_full.workspace, lambda: None, print)]

    endings = asyncio.run(scenario())
    slurm.run("scancel", theirs)
    assert [ended.outcome for ended in endings] == ["withdrawn"] * 3, endings
    assert "sleeping and retrying" in endings[2].reason


@pytest.mark.long
def test_why_says_that_the_controller_is_down_and_the_job_then_runs_with_no_retry(slurm, sites, as_it_was):
    hpc = sites.org("hpc", "--backend", "slurm", apps={"sh.toml": SHELL_APP}, start=False)
    hpc.configure("slurm", 'poll = "1s"')
    hpc.start().lidc("run", "sh", "script=true")
    slurm.restart_controller(None)
    job = hpc.lidc("submit", "sh", "script=:", "--retries", 0).stdout.strip()
    eventually(lambda: "its Slurm controller does not answer" in hpc.lidc("why", job).stdout, 30)
    slurm.restart_controller()
    assert hpc.json("wait", job)["attempts"] == 1


@pytest.mark.long
def test_a_site_that_does_not_schedule_memory_runs_jobs(slurm, bench, as_it_was):
    slurm.restart_controller(
        lambda conf: conf.replace("CR_Core_Memory", "CR_Core").replace(" RealMemory=16384", "")
    )
    eventually(slurm.is_idle)
    [node] = supply_of(bench, partition="big").nodes
    assert node.size.memory_mib >= 1024
    assert run_all(bench, [bench.task("true", memory_mib=512)], partition="big") == ["succeeded"]


def test_why_names_the_limit_and_a_job_that_cannot_end_before_maintenance_goes_elsewhere(slurm, sites):
    hpc = sites.org("hpc", "--backend", "slurm", "--cpu", 64, apps={"sh.toml": SHELL_APP}, start=False)
    short = SHELL_APP.replace('name = "sh"', 'name = "quick"') + '[site]\npartition = "short"\n'
    (hpc.dir / "apps/quick.toml").write_text(short)
    hpc.configure("slurm", f'partition = "{ALL}"\npoll = "1s"')
    with slurm.maintenance("now+2hours", "fat"):
        other = sites.org("other", "--cpu", 8, apps={"sh.toml": SHELL_APP})
        sites.connect(other, hpc.start())

        def said(app, *words, status=1):
            verdicts = hpc.json("submit", app, "script=true", *words, "--dry-run", status=status)["clusters"]
            return next(verdict["reason"] for verdict in verdicts if verdict["cluster"] == "hpc/main")

        eventually(lambda: hpc.sees(other) == "alive")
        assert said("quick", "--time", "1h") == "the job asks for 1h, and it allows 30m"
        assert said("quick", "--cpu", 8).startswith(
            "the job needs 8 CPUs, 64MiB memory, and its largest node has 4"
        )
        assert said("sh", "--cpu", 8, status=0).endswith("and the job may run for 1d, since it has no --time")
        assert said("sh", "--cpu", 8, "--time", "1h", status=0).startswith("matches")
        assert hpc.json("run", "sh", "script=true", "--cpu", 8, "--retries", 0)["cluster"] == "other/main"


@pytest.mark.parametrize("grace_s", [0, pytest.param(30, marks=pytest.mark.long)])
def test_preemption_is_not_taken_for_the_admins_cancel(slurm, bench, grace_s):
    task = bench.task("trap 'exit 0' TERM; sleep 600 & wait")

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.starts)
            slurm.run("sbatch", "-pshort", "-c4", "-t1", "--mem=64M", "-o/dev/null", "--wrap=true")
            return await job.end

    with (
        slurm.changed("partitionname=short", "prioritytier=9", "prioritytier=1"),
        slurm.changed("partitionname=single", f"gracetime={grace_s}", "gracetime=0"),
    ):
        ended = asyncio.run(scenario())
    assert (ended.outcome, "preempted" in ended.reason, ended.by_admin) == ("lost", True, False), ended
    assert batch.ending(task.workspace, None) in (ended, None)


def test_a_failed_node_is_not_taken_for_the_admins_cancel(slurm, bench):
    task = bench.task("sleep 600")

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.starts)
            with slurm.changed("nodename=node", "state=down reason=test", "state=resume"):
                return await job.end

    ended = asyncio.run(scenario())
    eventually(slurm.is_idle)
    assert (ended.outcome, ended.reason, ended.by_admin) == ("lost", "its node failed", False)
    assert batch.ending(task.workspace, None) in (ended, None)
