"""What is particular to Slurm, on a real one."""

import asyncio
import os
import shutil

import pytest

from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.backends.slurm import batch
from lidc_agent.backends.slurm.script import SCRIPT
from lidc_agent.protocol.resources import UNLIMITED
from tests.backends.benches import UNTIL_RELEASED, logged, on_slurm, only_seq, slurm_bench
from tests.backends.jobs import until
from tests.processes import SHELL_APP, eventually

pytestmark = on_slurm


@pytest.fixture
def bench(slurm, tmp_path):
    return slurm_bench(tmp_path)


def listed(slurm, task, form):
    return slurm.run(
        "squeue", "--noheader", "--states=all", f"--name=lidc-{task.workspace.name}", f"--format={form}"
    ).strip()


def test_the_owners_choices_reach_slurm_and_no_parameter_reaches_its_script(slurm, bench, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "main")
    monkeypatch.setenv("A_TOKEN", "of the agent")
    command = ["sh", "-c", f'echo "$SITE $CUDA_VISIBLE_DEVICES $A_TOKEN"; {UNTIL_RELEASED}', "{text}"]
    task = bench.task(command, "params.text = {}", gpu=2, cpu=3, runtime_s=61, values={"text": ("needle",)})

    async def scenario():
        async with bench.following(
            task, partition="short", account="guests", qos="normal", setup=("export SITE=ours",)
        ) as job:
            await until(lambda: logged(task))
            assert listed(slurm, task, "%P %a %k %C %m %l") == "short guests ada@uni-a 3 128M 2:00"
            number = listed(slurm, task, "%i")
            assert "Requeue=0" in slurm.run("scontrol", "show", "job", number)
            assert slurm.run("scontrol", "write", "batch_script", number, "-").strip() == SCRIPT.strip()
            # Placed jobs come from squeue and free GPUs from sinfo. Either may show the start first.
            await until(lambda: task.workspace.name in job.backend.supply().placed)
            await until(lambda: [node.free.gpu for node in job.backend.supply().nodes] == [0])
            supply = job.backend.supply()
            [short] = supply.limits.partitions(task.app).values()
            assert (supply.nodes[0].free.amounts()[:2], short.max_runtime_s) == ((1, 8064), 1800)

    asyncio.run(scenario())
    assert logged(task) == "ours 0,1 \n"


def test_in_a_full_partition_a_job_waits_and_one_that_is_withdrawn_never_starts(slurm, bench):
    [theirs] = slurm.fill()
    kept, moved = bench.task("touch ran"), bench.task("touch ran")

    async def scenario():
        async with bench.following(moved) as leaving, bench.following(kept) as waiting:
            await until(lambda: waiting.waits and leaving.waits)
            supply = waiting.backend.supply()
            assert (supply.queue_places, [node.free.cpu for node in supply.nodes]) == (32, [0])
            assert leaving.waits == ["its nodes are busy (Resources)"]
            await leaving.backend.cancel(moved.workspace, unless_started=True)
            assert ((await leaving.end).outcome, listed(slurm, moved, "%T")) == ("withdrawn", "CANCELLED")
            slurm.run("scancel", theirs)
            assert (await waiting.end).outcome == "succeeded"

    asyncio.run(scenario())
    assert [os.listdir(task.workspace.work) for task in (kept, moved)] == [["ran"], []]


def test_a_batch_job_that_slurm_starts_a_second_time_runs_nothing(slurm, bench):
    task = bench.task("echo once >>starts")
    bench.run(task)
    with pytest.raises(AssertionError):
        slurm.run(
            "sbatch", "--wait", f"--chdir={task.workspace.root}", "--mem=64M", task.workspace.root / "job.sh"
        )
    assert (task.workspace.work / "starts").read_text() == "once\n"


def test_one_poll_serves_every_job(slurm, bench, tmp_path, monkeypatch):
    slurm.fill()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/squeue").write_text(
        f'#!/bin/sh\necho >>{tmp_path}/polls\nexec {shutil.which("squeue")} "$@"\n'
    )
    (tmp_path / "bin/squeue").chmod(0o755)
    tasks, waits = [bench.task("true") for _ in range(30)], set()

    async def scenario():
        async with bench.opened() as backend:
            for task in tasks:
                await backend.launch(task)
            await until(lambda: "None" not in slurm.run("squeue", "--states=pending", "--format=%r"))
            monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
            for task in tasks:
                follow = backend.wait(
                    task.workspace, lambda: None, lambda why, task=task: waits.add(task.workspace)
                )
                followers.append(asyncio.create_task(follow))
            await until(lambda: len(waits) == len(tasks))

    followers = []
    asyncio.run(scenario())
    assert len((tmp_path / "polls").read_text()) <= 2


def test_a_job_cancelled_by_hand_is_lost_also_when_slurm_has_forgotten_it(slurm, bench):
    task = bench.task("echo begun; sleep 600")

    async def scenario():
        async with bench.following(task) as job:
            await until(lambda: job.starts)
            slurm.run("scancel", listed(slurm, task, "%i"))
            return await job.end

    ended = asyncio.run(scenario())
    assert (ended.outcome, ended.by_admin) == ("lost", True)
    assert batch.ending(task.workspace, None) == ended


@pytest.mark.parametrize(
    ("script", "words"), [("exit 9", "status 9"), ("head -c 300m /dev/zero | tail", "128MiB")]
)
def test_an_ending_is_known_when_slurm_has_forgotten_the_job(bench, script, words):
    task = bench.task(script)
    ended = bench.run(task).exit
    assert (batch.ending(task.workspace, None), words in ended.reason) == (ended, True)


def test_agents_queue_in_a_partition_that_is_never_idle_and_move_a_job_to_room_elsewhere(slurm, sites):
    theirs = slurm.fill(jobs=1)
    home, other = sites.org("home", apps={}), sites.org("other", apps={})
    hpc = sites.org("hpc", "--backend", "slurm", apps={"sh.toml": SHELL_APP})
    sites.connect(home, hpc, other)
    script = "script=echo ${SLURM_JOB_ID:+in slurm} ran"
    stays = home.lidc("submit", "sh", script, "--require", 'TARGET.Org == "hpc"').stdout.strip()
    moves = home.lidc("submit", "sh", script, "--retries", 0).stdout.strip()
    for job in (stays, moves):
        eventually(lambda job=job: "in the queue of hpc/main" in home.json("status", job)["reason"])
    theirs += slurm.run("sbatch", "--parsable", "-c4", "--mem=64M", "-o/dev/null", "--wrap=sleep 600").split()

    (other.dir / "apps/sh.toml").write_text(SHELL_APP)
    assert (home.json("wait", moves)["cluster"], home.lidc("logs", moves).stdout) == ("other/main", "ran\n")
    assert "hpc/main handed it back unstarted" in home.lidc("why", moves).stdout
    assert len(slurm.run("squeue", "--noheader").splitlines()) == 3

    hpc.stop(kill=True)
    slurm.run("scancel", theirs[0])
    eventually(lambda: slurm.run("squeue", "--noheader", "--format=%i %T").split() == [theirs[1], "RUNNING"])
    hpc.start()
    assert (home.json("wait", stays)["attempts"], home.lidc("logs", stays).stdout) == (1, "in slurm ran\n")


def test_an_apptainer_image_with_no_shell_runs_its_program_once_and_keeps_its_output(slurm, tmp_path):
    bench = slurm_bench(tmp_path, apptainer=True)
    task = bench.task(["seq", "2"], 'stdout = "out"', image=only_seq(tmp_path / "only-seq"))
    ended = bench.run(task).exit
    assert (ended.outcome, logged(task)) == ("succeeded", ""), ended
    assert (task.workspace.work / "out").read_text() == "1\n2\n"


def test_reloaded_settings_hold_for_the_supply_and_the_next_job(slurm, bench):
    task = bench.task(UNTIL_RELEASED, runtime_s=61)

    async def scenario():
        async with bench.opened() as backend:
            options = SlurmOptions(partition="short", account="guests", queue=3, poll="1s")
            backend.reconfigure(UNLIMITED, options, KubernetesOptions())
            await until(lambda: list(backend.supply().limits.partitions(task.app)) == ["short"])
            assert backend.supply().queue_places == 3
            await backend.launch(task)
            assert listed(slurm, task, "%P %a") == "short guests"
            await backend.cancel(task.workspace)
            await backend.wait(task.workspace, lambda: None, lambda reason: None)

    asyncio.run(scenario())
