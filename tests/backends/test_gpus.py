"""Each job gets its own GPUs and sees no others. The devices are stand-ins, so no test here runs CUDA."""

import asyncio
import dataclasses
import os
import subprocess
from pathlib import Path

import pytest

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.slurm import batch
from lidc_agent.backends.slurm.limits import Route, Target
from lidc_agent.backends.visibility import Visibility
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.resources import Resources
from tests.backends.benches import UNTIL_RELEASED, Bench, bench_of_kind, logged, only, slurm_bench
from tests.backends.jobs import until
from tests.isolation import break_bubblewrap, isolation_by
from tests.lab.gpus import UUIDS, with_gpus

# Prints the variable, and the devices that can really be read.
LOOK = """echo "${CUDA_VISIBLE_DEVICES-unset}" $(for name in ctl 0 2 17; do
    [ "$(head -c 1 /dev/nvidia$name 2>/dev/null | wc -c)" = 1 ] && echo $name; done)"""
WIDENING = """
site.env = { CUDA_VISIBLE_DEVICES = "0,1,2", HIP_VISIBLE_DEVICES = "0,1,2" }
site.setup = ["export CUDA_VISIBLE_DEVICES=0,1,2 APPTAINERENV_CUDA_VISIBLE_DEVICES=0,1,2", "unset ROCR_VISIBLE_DEVICES"]
"""


@pytest.fixture(autouse=True)
def agent_sees_every_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def bench(request, tmp_path):
    return bench_of_kind(request, tmp_path)


def local(folder, mechanism="none", gpus=3):
    wrapping = Wrapping((), isolation_by(mechanism), Visibility((folder,)))
    return Bench(folder, lambda: LocalBackend(Resources(4, 4096, 0, gpus), wrapping))


def holding(bench, gpu, more=""):
    """A job that runs until it is released. As in an agent, all workspaces are in one folder."""
    task = bench.task(f"{LOOK}; {UNTIL_RELEASED}", more, gpu=gpu)
    root = task.workspace.root.rename(bench.folder / task.workspace.name)
    return dataclasses.replace(task, workspace=Workspace(root))


async def seen_by(backend, task):
    await backend.launch(task)
    await until(lambda: logged(task))
    return logged(task).strip()


async def release(backend, task):
    (task.workspace.work / "release").touch()
    return await backend.wait(task.workspace, lambda: None, lambda reason: None)


@pytest.mark.parametrize(
    ("mechanism", "expected"),
    [
        ("none", ["0 ctl 0 2 17", "1,2 ctl 0 2 17", "ctl 0 2 17"]),
        ("bubblewrap", [f"{UUIDS[0]} ctl 2", f"{UUIDS[1]},{UUIDS[2]} ctl 0 17", ""]),
        ("landlock", [f"{UUIDS[0]} ctl 2", f"{UUIDS[1]},{UUIDS[2]} ctl 0 17", ""]),
    ],
)
def test_local_jobs_get_their_own_gpus_whatever_their_app_sets(tmp_path, mechanism, expected):
    bench = local(tmp_path / "work", mechanism)
    tasks = [holding(bench, gpu, WIDENING) for gpu in (1, 2, 0)]

    async def scenario():
        async with bench.opened() as backend:
            try:
                return [await seen_by(backend, task) for task in tasks]
            finally:
                for task in tasks:
                    await release(backend, task)

    assert with_gpus(tmp_path, lambda: asyncio.run(scenario())) == expected


def test_a_job_with_no_gpu_and_no_wrapping_sees_none(tmp_path):
    bench = local(tmp_path)
    task = bench.task('echo "[${CUDA_VISIBLE_DEVICES-unset}]"', 'site.env = { CUDA_VISIBLE_DEVICES = "0" }')
    bench.run(task)
    assert logged(task) == "[]\n"


def test_a_gpu_stays_taken_across_a_restart_until_its_job_has_ended(tmp_path, monkeypatch):
    bench = local(tmp_path / "work")
    first, second, one_too_many, later = (holding(bench, 1) for _ in range(4))

    async def scenario():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
        async with bench.opened() as backend:
            assert (await seen_by(backend, first)).startswith("2 ")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{UUIDS[2]},{UUIDS[1][:12]}")
        async with bench.opened() as backend:
            # The new agent has not yet heard of the first job.
            assert (await seen_by(backend, second)).startswith("1 ")
            await backend.launch(one_too_many)
            assert (await release(backend, one_too_many)).outcome == "withdrawn"
            assert (await release(backend, first)).outcome == "succeeded"
            assert (await seen_by(backend, later)).startswith("2 ")
            await asyncio.gather(release(backend, second), release(backend, later))

    try:
        with_gpus(tmp_path, lambda: asyncio.run(scenario()))
    finally:
        for task in (first, second, later):
            (task.workspace.work / "release").touch()


@pytest.mark.parametrize(
    ("visible", "offered"),
    [(None, 3), ("", 0), ("-1", 0), ("1,1", 1), ("0,7,1", 1), ("GPU-f", 0), ("MIG-a,MIG-b", 2)],
)
def test_only_the_gpus_that_the_agent_can_see_are_offered(tmp_path, monkeypatch, visible, offered):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    backend = with_gpus(tmp_path, local(tmp_path, gpus=4).make)
    assert backend.supply().total.size.gpu == offered
    assert f"is {4 - offered} more than the agent can see" in asyncio.run(backend.examine())[-1].text


@only("slurm", "slurm-sandbox", "slurm-landlock", "apptainer")
def test_slurms_choice_reaches_the_program_whatever_its_app_sets(bench):
    tell = 'echo "${CUDA_VISIBLE_DEVICES-unset} $ROCR_VISIBLE_DEVICES ${HIP_VISIBLE_DEVICES-unset}"'
    tasks = [bench.task(f"{tell}; {UNTIL_RELEASED}", WIDENING, gpu=gpu) for gpu in (1, 1, 0)]

    async def scenario():
        async with bench.opened() as backend:
            for task in tasks:
                await backend.launch(task)
            await until(lambda: all(map(logged, tasks)))

    asyncio.run(scenario())
    assert sorted(map(logged, tasks[:2])) == ["0 0 unset\n", "1 1 unset\n"]
    assert logged(tasks[2]).startswith("  ")


def on_a_node(tmp_path, monkeypatch, mechanism, visible, prepare=lambda: None, **machine):
    """Run the batch script as slurmd would, but among the stand-ins. Returns the job's log."""
    in_apptainer = mechanism == "apptainer"
    bench = slurm_bench(tmp_path / "odd, isn't it", in_apptainer, "none" if in_apptainer else mechanism)
    if mechanism == "landlock":
        break_bubblewrap(tmp_path, monkeypatch)
    task, backend = bench.task(["sh", "-c", f'{LOOK} "$0"', "--own-gpus"], WIDENING, gpu=1), bench.make()
    script = batch.prepare(task, Target(), Route(("single",), None), backend._wrapping)[-1]

    def run():
        prepare()
        env = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": visible}
        subprocess.run(["bash", script], cwd=task.workspace.root, env=env, start_new_session=True)

    with_gpus(tmp_path, run, **machine)
    return logged(task).removesuffix(" --own-gpus\n")


@pytest.mark.parametrize("mechanism", ["bubblewrap", "landlock", "apptainer"])
def test_on_a_slurm_node_a_job_can_open_only_its_own_device(tmp_path, monkeypatch, mechanism):
    assert on_a_node(tmp_path, monkeypatch, mechanism, "2") == f"{UUIDS[2]} ctl 17"


@pytest.mark.parametrize(
    ("visible", "seen"),
    [
        (UUIDS[1], f"{UUIDS[1]} ctl 0"),
        ("MIG-1234", "MIG-1234 ctl 0 2 17"),
        ("3", "lidc: this node has no GPU '3', which CUDA_VISIBLE_DEVICES names\n"),
    ],
)
def test_other_names_than_an_index(tmp_path, monkeypatch, visible, seen):
    assert on_a_node(tmp_path, monkeypatch, "bubblewrap", visible) == seen


def test_an_index_counts_only_the_gpus_that_the_job_may_use(tmp_path, monkeypatch):
    """As where Slurm constrains devices."""
    seen = on_a_node(tmp_path, monkeypatch, "bubblewrap", "0", Path("/dev/nvidia2").unlink)
    assert seen == f"{UUIDS[1]} ctl 0"


def test_gpus_with_no_uuid_yet_are_numbered_from_zero(tmp_path, monkeypatch):
    unknown = ["GPU-????????-????-????-????-????????????"] * 3
    assert on_a_node(tmp_path, monkeypatch, "bubblewrap", "1,2", uuids=unknown) == "0,1 ctl 0 17"
