"""Confirms the success of a pod that could not flush its results, because its image lacks a shell or `sync`.

Kubernetes may record the success while the results are only in the node's memory. So the agent flushes them through
its own mount, and then makes sure that the node has been up since the pod ended.
"""

import asyncio
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.backends.kubernetes import pods
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.objects import Node, Page, Pod
from lidc_agent.backends.local.records import UNSAVED, sync
from lidc_agent.host.mounts import LOCAL_FILESYSTEMS, NETWORK_FILESYSTEMS, filesystem_of

_IN_DOUBT = (
    "its pod could not flush the outputs to disk, as in an image with no shell or `sync`, "
    "and its node has since restarted or gone"
)
# The file cannot be reached, or its file system has no such thing as a flush.
_HARMLESS = (errno.EACCES, errno.ENOENT, errno.ENAMETOOLONG, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


async def confirm(api: Api, workspace: Workspace, program: str, success: Exit, pod: Pod | None) -> Exit:
    """The success itself, or a loss in its place."""
    try:
        await asyncio.to_thread(_flush, workspace)
    except OSError as error:
        unsaved = endings.exited(program, 0, f"{UNSAVED} {error.strerror}")
        return replace(success, outcome="lost", reason=unsaved.reason, exit_code=None)
    ended_at = (pod and pods.ended_at(pod)) or success.ended_at
    if ended_at and await _has_stayed_up(api, workspace, pod.spec.node_name if pod else None, ended_at):
        return success
    return replace(success, outcome="lost", reason=_IN_DOUBT, exit_code=None)


def _flush(workspace: Workspace) -> None:
    folders = [str(workspace.work), str(workspace.streams)]
    while folders:
        with _ignoring_harmless_errors(), os.scandir(folder := folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    _flush_file(entry.path)
            sync(folder)


def _flush_file(path: str) -> None:
    with _ignoring_harmless_errors(), open(path, "rb", buffering=0) as file:
        # A read makes a file system such as CephFS fetch what another machine still caches.
        os.pread(file.fileno(), 1, max(0, os.fstat(file.fileno()).st_size - 1))
        os.fsync(file.fileno())


@contextmanager
def _ignoring_harmless_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _HARMLESS:
            raise


async def _has_stayed_up(api: Api, workspace: Workspace, node: str | None, since: float) -> bool:
    filesystem = await asyncio.to_thread(filesystem_of, workspace.root)
    # The results may have been in this machine's memory, and Kubernetes does not notice a quick restart.
    if not filesystem.startswith(NETWORK_FILESYSTEMS) and psutil.boot_time() > since:
        return False
    try:
        found = await _find_node(api, node) if node else None
    except ApiError:
        return True  # The agent lacks the right to list nodes, so it cannot tell.
    # Of the shared file systems, only NFS flushes a file as soon as it is closed.
    return _is_ready_since(found, since) if found else filesystem.startswith(("nfs", *LOCAL_FILESYSTEMS))


async def _find_node(api: Api, name: str) -> Node | None:
    async for trial in retrying_if(is_transient):
        with trial:
            found = await api.call("GET", "/api/v1/nodes", Page[Node], fieldSelector=f"metadata.name={name}")
    return next(iter(found.items), None)


def _is_ready_since(node: Node, since: float) -> bool:
    ready = node.status.condition("Ready")
    return bool(ready and ready.last_transition_time and ready.last_transition_time.timestamp() <= since)
