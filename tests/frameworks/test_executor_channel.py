"""An executor on another node cannot use the socket, and comes by the spool of files."""

import asyncio
import os
import pickle
import sys

import pytest

from lidc_agent.backends.executor_channel import FolderChannel
from lidc_agent.executor.frames import Frames, Kind, frame, pack_plain, unpack_plain
from lidc_agent.executor.spool import SOCKET
from lidc_agent.frameworks.bundle import write_bundle


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_the_bundle_needs_nothing_installed_and_works_through_the_spool(tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    content, frames, came = os.urandom(6_000_000), Frames(), []

    async def scenario():
        channel = await FolderChannel.open(folder)
        (folder / SOCKET).unlink()
        executor = await asyncio.create_subprocess_exec(
            sys.executable, "-I", "-S", write_bundle(tmp_path), env={"TMPDIR": str(folder)}
        )
        try:
            channel.write(
                frame(Kind.SET_UP, 0, pickle.dumps(bytes)) + frame(Kind.TASK, 1, pickle.dumps(content)), False
            )
            await until(lambda: came.extend(frames.feed(channel.take(2**30))) or len(came) == 3)
            channel.write(b"", True)
            await until(lambda: executor.returncode is not None)
        finally:
            channel.close()
            if executor.returncode is None:
                executor.kill()
        return executor.returncode

    assert asyncio.run(scenario()) == 0
    assert [kind for kind, _, _ in came] == [Kind.HELLO, Kind.READY, Kind.FINISHED]
    assert (unpack_plain(came[2][2]) == content, os.listdir(folder)) == (True, [])


@pytest.mark.parametrize("plant", [lambda path: path.symlink_to("../secret"), os.mkfifo])
def test_the_agent_reads_only_plain_files_from_the_spool(tmp_path, plant):
    (folder := tmp_path / "tmp").mkdir()
    (tmp_path / "secret").write_text("a key")
    plant(folder / "lidc-out-0")

    async def scenario():
        channel = await FolderChannel.open(folder)
        await until(lambda: channel.closed)
        return channel.output

    assert asyncio.run(scenario()) == b""


def test_plain_data_of_too_many_items_is_refused():
    with pytest.raises(ValueError, match="items"):
        unpack_plain(pack_plain([[None] * 2**20] * 9))
