"""Confirms the success of a pod that could not flush its results, because its image lacks a shell or `sync`.

Kubernetes may record the success while the results are only in the node's memory. So the agent flushes them through
its own mount, and then makes sure that the node has been up since the pod ended.
"""

import asyncio
import os
import stat
from contextlib import suppress
from dataclasses import replace

import psutil

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.backends.kubernetes import pods
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.objects import Node, Page, Pod
from lidc_agent.backends.local.records import UNSAVED
from lidc_agent.host.mounts import network_filesystem

_IN_DOUBT = "its node may have lost power before the outputs were flushed; an image with a shell and `sync` avoids that"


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
    for top in (workspace.work, workspace.streams):
        for _, _, names, folder in os.fwalk(top):
            for name in names:
                with suppress(PermissionError):
                    if stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                        _flush_file(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))
            os.fsync(folder)


def _flush_file(descriptor: int) -> None:
    try:
        # A read makes a shared file system fetch what another machine still caches.
        os.pread(descriptor, 1, max(0, os.fstat(descriptor).st_size - 1))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def _has_stayed_up(api: Api, workspace: Workspace, node: str | None, since: float) -> bool:
    shared_by = await asyncio.to_thread(network_filesystem, workspace.root)
    # On a local disk, the node is this machine. Kubernetes may not have noticed a quick restart.
    if shared_by is None and psutil.boot_time() > since:
        return False
    if node is None:
        # The pod is gone, perhaps with its node. Only NFS flushes a file as soon as it is closed.
        return shared_by is None or shared_by.startswith("nfs")
    try:
        async for trial in retrying_if(is_transient):
            with trial:
                found = await api.call(
                    "GET", "/api/v1/nodes", Page[Node], fieldSelector=f"metadata.name={node}"
                )
    except ApiError:
        return True  # We may not list nodes.
    return any(_is_ready_since(each, since) for each in found.items)


def _is_ready_since(node: Node, since: float) -> bool:
    ready = node.status.condition("Ready")
    return bool(ready and ready.last_transition_time and ready.last_transition_time.timestamp() <= since)
