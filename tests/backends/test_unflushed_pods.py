"""A pod whose image cannot flush its results, on a real Kubernetes."""

import asyncio
import errno
import json
import os
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import msgpack
import psutil
import pytest

from lidc_agent.backends.kubernetes import unflushed
from lidc_agent.backends.kubernetes.unflushed import NOTICE_DEAD_NODE_S
from tests.backends.benches import account, finished_unwatched, kubernetes_bench, on_kubernetes
from tests.lab import images
from tests.power import opened_path
from tests.processes import eventually
from tests.requirements import need_program

pytestmark = on_kubernetes


def without_sync(root):
    (images.busybox(root) / "bin/sync").unlink()
    (root / "bin/sh").unlink()  # BusyBox's own shell would still find its `sync`.
    images.add_program(root, need_program("dash"), "bin/sh")
    return root


@pytest.fixture
def bench(space):
    return kubernetes_bench(space)


@pytest.fixture
def task(space, bench):
    """It has succeeded while the agent was down."""
    task = bench.task(
        "echo result >out; mkfifo fifo", image=space.cluster.load("localhost/no-sync:1", without_sync)
    )
    finished_unwatched(space, bench, task)
    return task


@pytest.fixture(autouse=True)
def prompt(monkeypatch):
    """Unless a test sets another clock, the agent's flush is never late, however slow this machine is."""
    monkeypatch.setattr(unflushed, "time", SimpleNamespace(time=lambda: 0))
    monkeypatch.setattr(unflushed, "NOTICE_DEAD_NODE_S", 0)


@pytest.fixture
def late(prompt, monkeypatch):
    """The agent's flush on CephFS ends a minute after the pod."""
    monkeypatch.setattr(unflushed, "time", SimpleNamespace(time=lambda: time.time() + 60))
    monkeypatch.setattr(unflushed, "filesystem_of", lambda path: "ceph")


def outcome(bench, task):
    return bench.run(task, launch=False).exit.outcome


async def launch(bench, task):
    async with bench.opened() as backend:
        await backend.launch(task)


def running_pods(space):
    return [pod for pod in space.items("pods") if pod["status"]["phase"] == "Running"]


def start_lasting_pod(space, bench):
    task, before = bench.task("until [ -e go ]; do sleep 0.1; done"), len(running_pods(space))
    asyncio.run(launch(bench, task))
    eventually(lambda: len(running_pods(space)) > before)
    return task


def finish_pod_without_sync(space, bench):
    task = bench.task("echo result >out", image=space.cluster.load("localhost/no-sync:1", without_sync))
    asyncio.run(launch(bench, task))
    eventually(lambda: any(pod["status"]["phase"] == "Succeeded" for pod in space.items("pods")))
    return task


def show_old_pod_on_another_node(space):
    [model] = running_pods(space)
    metadata = {"name": "elsewhere", "namespace": space.name}
    space.cluster.apply(model | {"metadata": metadata, "spec": model["spec"] | {"nodeName": "another"}})
    model["status"]["containerStatuses"][0]["state"]["running"]["startedAt"] = "2020-01-01T00:00:00Z"
    status = {key: model["status"][key] for key in ("phase", "containerStatuses")}
    space.kubectl("patch", "pod", "elsewhere", "--subresource=status", "-p", json.dumps({"status": status}))


@contextmanager
def readiness_changed_now(space):
    def date_readiness(moment):
        ready = {"type": "Ready", "lastTransitionTime": moment}
        patch = json.dumps({"status": {"conditions": [ready]}})
        space.kubectl("patch", "node", "node", "--subresource=status", "-p", patch)

    [node] = space.items("nodes")
    [before] = (c["lastTransitionTime"] for c in node["status"]["conditions"] if c["type"] == "Ready")
    date_readiness(datetime.fromtimestamp(int(time.time()) + 1, UTC).isoformat())
    try:
        yield
    finally:
        date_readiness(before)


def test_the_agent_flushes_in_its_place_and_sees_a_refusal(bench, task, monkeypatch):

    def fsync(descriptor):
        if opened_path(descriptor) == task.workspace.work / "out":
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def unsupported(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", unsupported)
    assert outcome(bench, task) == "succeeded"
    monkeypatch.setattr(os, "fsync", fsync)
    ended = bench.run(task, launch=False).exit
    assert (ended.outcome, "could not be saved: Input/output error" in ended.reason) == ("lost", True), ended


def test_it_is_lost_if_the_machine_with_its_disk_has_restarted_since(space, bench, task, monkeypatch):
    flushing = bench.task("echo result >out")
    finished_unwatched(space, bench, flushing)
    monkeypatch.setattr(psutil, "boot_time", time.time)
    assert (outcome(bench, task), outcome(bench, flushing)) == ("lost", "succeeded")
    monkeypatch.setattr(unflushed, "filesystem_of", lambda path: "ceph")
    assert outcome(bench, task) == "succeeded"


def test_it_is_lost_if_its_node_has_not_been_ready_ever_since(space, bench, task):
    with readiness_changed_now(space):
        assert outcome(bench, task) == "lost"


def test_with_its_pod_gone_it_succeeds_only_if_no_other_machine_could_cache_its_results(
    space, bench, task, monkeypatch
):
    space.kubectl("delete", "pods", "--all")
    for kind, expected in (("xfs", "succeeded"), ("nfs4", "succeeded"), ("fuse.juicefs", "lost")):
        monkeypatch.setattr(unflushed, "filesystem_of", lambda path, kind=kind: kind)
        assert outcome(bench, task) == expected, kind


def test_it_is_lost_if_its_disk_has_moved_to_another_machine(space, bench, task, monkeypatch):
    space.kubectl("delete", "pods", "--all")
    monkeypatch.setattr(unflushed, "boot_id", lambda: "another")
    for kind, expected in (("ext4", "lost"), ("nfs4", "succeeded")):
        monkeypatch.setattr(unflushed, "filesystem_of", lambda path, kind=kind: kind)
        assert outcome(bench, task) == expected, kind


def test_a_plan_with_no_boot_id_is_not_taken_for_a_move(space, bench, task, monkeypatch):
    """Version 0.1.0 wrote such plans."""
    space.kubectl("delete", "pods", "--all")
    monkeypatch.setattr(unflushed, "filesystem_of", lambda path: "ext4")
    plan = task.workspace.root / "plan"
    fields = msgpack.unpackb(plan.read_bytes())
    assert fields.pop("boot_id")
    plan.write_bytes(msgpack.packb(fields))
    assert outcome(bench, task) == "succeeded"


def test_a_pod_that_ran_after_its_machine_restarted_succeeds(space, bench, monkeypatch):
    start_lasting_pod(space, bench)
    task = finish_pod_without_sync(space, bench)
    monkeypatch.setattr(unflushed, "boot_id", lambda: "another")
    monkeypatch.setattr(unflushed, "filesystem_of", lambda path: "ext4")
    assert outcome(bench, task) == "succeeded"


def test_a_late_flush_is_trusted_only_if_a_container_on_its_node_has_run_ever_since(space, bench, late):
    """A node that restarts quickly stays Ready, but all its containers start anew."""
    older = start_lasting_pod(space, bench)
    task = finish_pod_without_sync(space, bench)
    assert outcome(bench, task) == "succeeded"

    time.sleep(1)  # Kubernetes gives times in whole seconds.
    start_lasting_pod(space, bench)
    (older.workspace.work / "go").touch()
    eventually(lambda: len(running_pods(space)) == 1)
    show_old_pod_on_another_node(space)
    ended = bench.run(task, launch=False).exit
    assert (ended.outcome, "its node may have restarted" in ended.reason) == ("lost", True), ended


def test_after_a_late_flush_kubernetes_is_given_time_to_notice_a_dead_node(space, bench, late, monkeypatch):
    async def sleep_while_it_notices(seconds):
        if seconds >= 55:  # The default grace period, and the time between two looks at a node.
            stack.enter_context(readiness_changed_now(space))

    start_lasting_pod(space, bench)
    task = finish_pod_without_sync(space, bench)
    monkeypatch.setattr(unflushed, "NOTICE_DEAD_NODE_S", NOTICE_DEAD_NODE_S)
    monkeypatch.setattr(
        unflushed, "asyncio", SimpleNamespace(sleep=sleep_while_it_notices, to_thread=asyncio.to_thread)
    )
    with ExitStack() as stack:
        ended = bench.run(task, launch=False).exit
    assert (ended.outcome, "has since restarted or gone" in ended.reason) == ("lost", True), ended


def test_a_file_system_that_locks_ranges_is_read_whole(bench, task, monkeypatch):
    def noting_pread(descriptor, length, offset):
        if opened_path(descriptor) == task.workspace.work / "out":
            read.update(range(offset, offset + length))
        return pread(descriptor, length, offset)

    pread, read, size = os.pread, set(), len("result\n")
    monkeypatch.setattr(os, "pread", noting_pread)
    monkeypatch.setattr(unflushed, "CHUNK_BYTES", 2)
    for kind, expected in (("ceph", {size - 1}), ("lustre", set(range(size)))):
        monkeypatch.setattr(unflushed, "filesystem_of", lambda path, kind=kind: kind)
        assert (outcome(bench, task), read) == ("succeeded", expected), kind


def test_the_limit_on_reading_is_for_all_files_together(bench, task, monkeypatch):
    for name in "ab":
        (task.workspace.work / name).write_bytes(bytes(600))
    monkeypatch.setattr(unflushed, "MOST_READ_BYTES", 1000)
    assert outcome(bench, task) == "succeeded"
    monkeypatch.setattr(unflushed, "filesystem_of", lambda path: "lustre")
    ended = bench.run(task, launch=False).exit
    assert (ended.outcome, "would have to read" in ended.reason) == ("lost", True), ended


def test_without_the_right_to_list_nodes_a_slow_handover_is_not_trusted(space, bench, task, monkeypatch):
    def stalling_pread(descriptor, length, offset):
        clock.now += stall_s
        return pread(descriptor, length, offset)

    [pod] = space.items("pods")
    [container] = pod["status"]["containerStatuses"]
    ended_at = datetime.fromisoformat(container["state"]["terminated"]["finishedAt"]).timestamp()
    pread, kubeconfig, clock = os.pread, account(space, "confined"), SimpleNamespace(time=lambda: clock.now)
    monkeypatch.setattr(os, "pread", stalling_pread)
    monkeypatch.setattr(unflushed, "time", clock)
    for kind, stall_s, expected in (
        ("ceph", 0, "succeeded"),
        ("nfs4", 60, "succeeded"),
        ("ceph", 60, "lost"),
    ):
        monkeypatch.setattr(unflushed, "filesystem_of", lambda path, kind=kind: kind)
        clock.now = ended_at
        ended = bench.run(task, launch=False, kubeconfig=kubeconfig).exit
        assert ended.outcome == expected, (kind, stall_s, ended)
    assert "right to list nodes" in ended.reason
