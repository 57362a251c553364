import asyncio
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.local.backend import LocalBackend
from lidc_agent.backends.wrapping import Wrapping
from tests.backends.jobs import SIZE, finish, is_gone, make_task, noted, opened, until
from tests.processes import eventually

GATED = "echo $$ >main; until [ -e release ]; do sleep 0.02; done; "

AGENT = """
import asyncio, pickle, signal, sys
from tests.backends.jobs import opened

for number in (signal.SIGHUP, signal.SIGINT):  # Under nohup or in the background, these come ignored.
    signal.signal(number, signal.SIG_DFL)

async def main():
    async with opened() as backend:
        backend._launcher._channel()
        print("open", flush=True)
        await backend.launch(pickle.load(sys.stdin.buffer))
        print("launched", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@contextmanager
def agent_process():
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", AGENT],
        cwd=Path(__file__).parents[2],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    ) as agent:
        try:
            assert agent.stdout.readline() == b"open\n"
            yield agent
        finally:
            agent.kill()


def launch_in(agent, task):
    agent.stdin.write(pickle.dumps(task))
    agent.stdin.flush()
    assert agent.stdout.readline() == b"launched\n"


def forker_of(pid):
    # A process has no command line until its exec is complete.
    (forker,) = eventually(
        lambda: [child for child in psutil.Process(pid).children() if "forker" in " ".join(child.cmdline())]
    )
    return forker


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_a_job_outlives_the_agent_with_its_exit_code(tmp_path, blow):
    task = make_task(tmp_path, ["sh", "-c", GATED + "exit 7"])

    async def scenario():
        with agent_process() as agent:
            forker = forker_of(agent.pid)
            launch_in(agent, task)
            main = await noted(task, "main")
            os.killpg(agent.pid, blow)
            agent.communicate()  # Returns only when nothing holds the agent's pipes.
        await until(lambda: is_gone(forker))
        assert not is_gone(main)
        async with opened() as backend:
            return await backend.wait(task.workspace, (task.workspace.work / "release").touch, print)

    ended = asyncio.run(scenario())
    assert (ended.outcome, ended.exit_code) == ("failed", 7)


def test_limits_hold_while_no_agent_runs(tmp_path):
    grow = f"exec {sys.executable} -c 'import time; data = b\"x\" * 150_000_000; time.sleep(600)'"
    task = make_task(tmp_path, ["sh", "-c", GATED + grow], memory_mib=64)

    async def scenario():
        with agent_process() as agent:
            launch_in(agent, task)
            supervisor = (await noted(task, "main")).parent()
        (task.workspace.work / "release").touch()
        await until(lambda: is_gone(supervisor))
        return await finish(LocalBackend(SIZE, Wrapping()), task)

    assert "64MiB" in asyncio.run(scenario()).reason


def test_a_restarted_agent_can_cancel(tmp_path):
    task = make_task(tmp_path, ["sh", "-c", GATED])

    async def scenario():
        async with opened() as backend:
            await backend.launch(task)
        main = await noted(task, "main")
        async with opened() as backend:
            await backend.cancel(task.workspace)
            assert (await finish(backend, task)).outcome == "cancelled"
        assert is_gone(main)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("then", "outcome"), [("resume", "succeeded"), ("kill", "lost"), ("cancel", "cancelled")]
)
def test_a_launch_still_on_its_way_at_a_crash_is_waited_for(tmp_path, then, outcome):
    task = make_task(tmp_path, ["touch", "ran"])

    async def scenario():
        with agent_process() as agent:
            forker = forker_of(agent.pid)
            forker.suspend()
            launch_in(agent, task)
        async with opened() as backend:
            waiting = asyncio.create_task(finish(backend, task))
            other = make_task(tmp_path / "other", ["true"])
            await backend.launch(other)
            await finish(backend, other)
            was_waiting = not waiting.done()
            if then == "cancel":
                await backend.cancel(task.workspace)
            forker.send_signal(signal.SIGKILL if then == "kill" else signal.SIGCONT)
            assert was_waiting
            return await waiting

    assert asyncio.run(scenario()).outcome == outcome
    assert (task.workspace.work / "ran").exists() == (outcome == "succeeded")


def test_an_attempt_that_left_no_trace_is_lost(tmp_path):
    waiting = LocalBackend(SIZE, Wrapping()).wait(
        Workspace(tmp_path / "nothing"), lambda: pytest.fail("started"), print
    )
    assert asyncio.run(waiting).outcome == "lost"


@pytest.mark.skipif(sys.platform != "linux", reason="uses setsid(1)")
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_supervisor_is_lost_with_no_process_left_and_no_other_job_hurt(tmp_path, blow):
    script = """
        (setsid sh -c 'echo $$ >daemon; exec sleep 600' &)
        (env -i sh -c 'echo $$ >bare; exec sleep 600' &)
        exec env -i sh -c 'echo $$ >main; exec sleep 600'
    """
    task = make_task(tmp_path, ["sh", "-c", script])
    other = make_task(tmp_path / "other", ["sh", "-c", GATED])

    async def scenario():
        async with opened() as backend:
            await backend.launch(task)
            await backend.launch(other)
            family = [await noted(task, name) for name in ("main", "daemon", "bare")]
            await until((task.workspace.root / "started").exists)
            family[0].parent().send_signal(blow)
            assert (await finish(backend, task)).outcome == "lost"
            assert all(map(is_gone, family))
            (other.workspace.work / "release").touch()
            assert (await finish(backend, other)).outcome == "succeeded"

    asyncio.run(scenario())


def test_a_dead_forker_is_replaced_and_its_jobs_go_on(tmp_path):
    first = make_task(tmp_path / "first", ["sh", "-c", GATED])
    second = make_task(tmp_path / "second", ["touch", str(first.workspace.work / "release")])

    async def scenario():
        async with opened() as backend:
            await backend.launch(first)
            await noted(first, "main")
            forker = forker_of(os.getpid())
            forker.kill()
            await until(lambda: is_gone(forker))
            await backend.launch(second)
            return [(await finish(backend, task)).outcome for task in (second, first)]

    assert asyncio.run(scenario()) == ["succeeded", "succeeded"]
