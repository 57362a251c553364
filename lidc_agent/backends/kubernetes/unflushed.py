"""Confirms the success of a pod that could not flush its results, because its image lacks a shell or `sync`.

Kubernetes may record the success while the results are only in the node's memory. So the agent flushes them through
its own mount, and then makes sure that the node has been up since the pod ended.
"""

import asyncio
import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.backends.kubernetes import pods
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.objects import Node, Object, Page, Pod
from lidc_agent.backends.local.records import UNSAVED, sync
from lidc_agent.host.mounts import LOCAL_FILESYSTEMS, NETWORK_FILESYSTEMS, filesystem_of

T = TypeVar("T", bound=Object)

# On other file systems than these, a closed file may be only in another node's memory. A read makes that node hand it
# over. If the node is dead, the read waits until the file system gives it up, and then finds the file cut short.
_UNCACHED_BY_OTHERS = ("nfs", *LOCAL_FILESYSTEMS)
# CephFS and its like wait longer than this for a dead node.
PROMPT_HANDOVER_S = 30.0
# By default, Kubernetes shows a dead node as Ready for up to 55 s.
NOTICE_DEAD_NODE_S = 60.0
# These have the node hand over only the part of a file that is read.
_LOCKED_BY_RANGE = ("lustre", "gpfs")
# A sparse file can be of any size, and would take forever to read.
MOST_READ_BYTES = 1 << 40
CHUNK_BYTES = 16 << 20

_NOT_FLUSHED = "its pod could not flush the outputs to disk, as in an image with no shell or `sync`"
_NODE_FAILED = "its node has since restarted or gone"
_MAY_NOT_LIST = "without the right to list nodes and pods the agent cannot tell whether its node stayed up"
_MAY_HAVE_RESTARTED = "its node may have restarted, since no container there has been running ever since"
_TOO_LARGE = "the agent would have to read over 1 TiB to flush them"
# The file cannot be reached, or its file system has no such thing as a flush.
_HARMLESS = (errno.EACCES, errno.ENOENT, errno.ENAMETOOLONG, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class _InDoubt(Exception):
    """Says why the results may be cut short."""


@cache
def boot_id() -> str:
    """Differs between machines, and after a restart. It is empty on other systems than Linux."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


async def confirm(
    api: Api, workspace: Workspace, requested: pods.PodRequest, success: Exit, pod: Pod | None
) -> Exit:
    """The success itself, or a loss in its place."""
    ended_at = (pod and pods.ended_at(pod)) or success.ended_at
    node = pod.spec.node_name if pod else None
    try:
        filesystem = await asyncio.to_thread(filesystem_of, workspace.root)
        sizes = await asyncio.to_thread(_flush, workspace)
        if filesystem.startswith(_LOCKED_BY_RANGE):
            await _read_whole(sizes)
        if not ended_at or _has_lost_own_cache(filesystem, ended_at):
            raise _InDoubt(_NODE_FAILED)
        if _may_have_outlived_node(filesystem, requested, ended_at):
            await _prove_node_stayed_up(api, node, ended_at)
        else:
            await _look_for_trouble(api, filesystem, node, ended_at)
    except OSError as error:
        reason = endings.exited(requested.program, 0, f"{UNSAVED} {error.strerror}").reason
    except _InDoubt as doubt:
        reason = f"{_NOT_FLUSHED}, and {doubt}"
    else:
        return success
    return replace(success, outcome="lost", reason=reason, exit_code=None)


def _flush(workspace: Workspace) -> dict[str, int]:
    """Returns each file's size, by its path."""
    folders, sizes = [str(workspace.work), str(workspace.streams)], {}
    while folders:
        with _ignoring_harmless_errors(), os.scandir(folder := folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    with _ignoring_harmless_errors(), open(entry.path, "rb", buffering=0) as file:
                        sizes[entry.path] = size = os.fstat(file.fileno()).st_size
                        os.pread(file.fileno(), 1, max(0, size - 1))  # Makes the node hand the file over.
                        os.fsync(file.fileno())
            sync(folder)
    return sizes


async def _read_whole(sizes: dict[str, int]) -> None:
    if sum(sizes.values()) > MOST_READ_BYTES:
        raise _InDoubt(_TOO_LARGE)
    for path, size in sizes.items():
        for offset in range(0, size, CHUNK_BYTES):
            await asyncio.to_thread(_read_chunk, path, offset, min(CHUNK_BYTES, size - offset))


def _read_chunk(path: str, offset: int, length: int) -> None:
    with _ignoring_harmless_errors(), open(path, "rb", buffering=0) as file:
        os.pread(file.fileno(), length, offset)


@contextmanager
def _ignoring_harmless_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _HARMLESS:
            raise


def _has_lost_own_cache(filesystem: str, since: float) -> bool:
    """Whether the results may have been in the memory of the agent's machine, and that has restarted."""
    return not filesystem.startswith(NETWORK_FILESYSTEMS) and psutil.boot_time() > since


def _may_have_outlived_node(filesystem: str, requested: pods.PodRequest, since: float) -> bool:
    """Whether the agent's flush would have succeeded even if the node had died with the results in its memory."""
    if filesystem.startswith(LOCAL_FILESYSTEMS):
        # A cloud's disk can move with the agent, from a dead node to one that has long been up.
        return requested.boot_id not in ("", boot_id())
    return not filesystem.startswith(_UNCACHED_BY_OTHERS) and time.time() - since >= PROMPT_HANDOVER_S


async def _prove_node_stayed_up(api: Api, name: str | None, since: float) -> None:
    for pause_s in (0, NOTICE_DEAD_NODE_S):
        await asyncio.sleep(pause_s)
        try:
            if not ((node := await _find_node(api, name)) and _is_ready_since(node, since)):
                raise _InDoubt(_NODE_FAILED)
            others = await _list(api, "pods", Page[Pod], f"spec.nodeName={name},status.phase=Running")
        except ApiError:
            raise _InDoubt(_MAY_NOT_LIST) from None
        # A node that restarts quickly stays Ready. Most nodes run something lasting, such as the volume's driver.
        if not any(pods.has_run_since(other, since) for other in others):
            raise _InDoubt(_MAY_HAVE_RESTARTED)


async def _look_for_trouble(api: Api, filesystem: str, name: str | None, since: float) -> None:
    try:
        node = await _find_node(api, name)
    except ApiError:
        return
    is_fine = _is_ready_since(node, since) if node else filesystem.startswith(_UNCACHED_BY_OTHERS)
    if not is_fine:
        raise _InDoubt(_NODE_FAILED)


async def _find_node(api: Api, name: str | None) -> Node | None:
    found = await _list(api, "nodes", Page[Node], f"metadata.name={name}") if name else []
    return next(iter(found), None)


async def _list(api: Api, kind: str, page: type[Page[T]], selector: str) -> list[T]:
    async for trial in retrying_if(is_transient):
        with trial:
            found = await api.call("GET", f"/api/v1/{kind}", page, fieldSelector=selector)
    return found.items


def _is_ready_since(node: Node, since: float) -> bool:
    ready = node.status.condition("Ready")
    return bool(ready and ready.last_transition_time and ready.last_transition_time.timestamp() <= since)
