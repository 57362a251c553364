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

import psutil

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.backends.kubernetes import pods
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.objects import Node, Page, Pod
from lidc_agent.backends.local.records import UNSAVED, sync
from lidc_agent.host.mounts import LOCAL_FILESYSTEMS, NETWORK_FILESYSTEMS, filesystem_of

# On other file systems than these, a closed file may be only in another node's memory. A read makes that node hand it
# over. If the node is dead, the read waits until the file system gives it up, and then finds the file cut short.
_UNCACHED_BY_OTHERS = ("nfs", *LOCAL_FILESYSTEMS)
# CephFS and its like wait longer than this for a dead node.
PROMPT_HANDOVER_S = 30.0
# These have the node hand over only the part of a file that is read.
_LOCKED_BY_RANGE = ("lustre", "gpfs")
# A sparse file can be of any size, and would take forever to read.
MOST_READ_BYTES = 1 << 40
CHUNK_BYTES = 16 << 20

_BOOT_ID = "boot-id"
_NOT_FLUSHED = "its pod could not flush the outputs to disk, as in an image with no shell or `sync`"
_NODE_FAILED = "its node has since restarted or gone"
_MAY_NOT_LIST = "the agent flushed them too late to be sure of them without the right to list nodes"
_DID_NOT_WATCH = "the agent saw the pod too late and cannot tell whether its node restarted"
_TOO_LARGE = "the agent would have to read over 1 TiB to flush them"
# The file cannot be reached, or its file system has no such thing as a flush.
_HARMLESS = (errno.EACCES, errno.ENOENT, errno.ENAMETOOLONG, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class _InDoubt(Exception):
    """Says why the results may be cut short."""


def note_boot_id(workspace: Workspace, boot_id: str) -> None:
    """Store the node's boot id, once. A node that restarts quickly stays Ready, but its boot id changes."""
    with suppress(OSError), (workspace.root / _BOOT_ID).open("x") as file:
        file.write(boot_id)


async def confirm(api: Api, workspace: Workspace, program: str, success: Exit, pod: Pod | None) -> Exit:
    """The success itself, or a loss in its place."""
    ended_at = (pod and pods.ended_at(pod)) or success.ended_at
    node = pod.spec.node_name if pod else None
    try:
        filesystem = await asyncio.to_thread(filesystem_of, workspace.root)
        sizes = await asyncio.to_thread(_flush, workspace)
        if filesystem.startswith(_LOCKED_BY_RANGE):
            await _read_whole(sizes)
        if not ended_at or not await _has_stayed_up(api, workspace, filesystem, node, ended_at):
            raise _InDoubt(_NODE_FAILED)
    except OSError as error:
        reason = endings.exited(program, 0, f"{UNSAVED} {error.strerror}").reason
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


async def _has_stayed_up(
    api: Api, workspace: Workspace, filesystem: str, node: str | None, since: float
) -> bool:
    # The results may have been in this machine's memory.
    if not filesystem.startswith(NETWORK_FILESYSTEMS) and psutil.boot_time() > since:
        return False
    is_safe_anyway = filesystem.startswith(_UNCACHED_BY_OTHERS) or time.time() - since < PROMPT_HANDOVER_S
    try:
        found = await _find_node(api, node) if node else None
    except ApiError:
        if is_safe_anyway:
            return True
        raise _InDoubt(_MAY_NOT_LIST) from None
    if found is None:
        return filesystem.startswith(_UNCACHED_BY_OTHERS)
    boot_id, noted_at = await asyncio.to_thread(_noted_boot_id, workspace)
    if not _is_ready_since(found, since) or boot_id not in ("", found.status.node_info.boot_id):
        return False
    # An id that was noted after the pod's end may already be that of the restarted node.
    if is_safe_anyway or (boot_id and noted_at <= since):
        return True
    raise _InDoubt(_DID_NOT_WATCH)


async def _find_node(api: Api, name: str) -> Node | None:
    async for trial in retrying_if(is_transient):
        with trial:
            found = await api.call("GET", "/api/v1/nodes", Page[Node], fieldSelector=f"metadata.name={name}")
    return next(iter(found.items), None)


def _is_ready_since(node: Node, since: float) -> bool:
    ready = node.status.condition("Ready")
    return bool(ready and ready.last_transition_time and ready.last_transition_time.timestamp() <= since)


def _noted_boot_id(workspace: Workspace) -> tuple[str, float]:
    """The id and when it was noted. It is empty if it never was, or if a power cut has lost it."""
    path = workspace.root / _BOOT_ID
    try:
        return path.read_text(), path.stat().st_mtime
    except FileNotFoundError:
        return "", 0.0
