"""The agent's side of the Kubernetes backend. A Job's name follows from its attempt, so a restart finds it."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lidc_agent.apps.command import image_of, is_pinned, program_name
from lidc_agent.apps.definition import App
from lidc_agent.backends import endings, job_script, steps, visibility
from lidc_agent.backends.executor_channel import FolderChannel
from lidc_agent.backends.interface import (
    ExecutorChannel,
    Exit,
    Finding,
    Located,
    Supply,
    Task,
    Wish,
    Workspace,
)
from lidc_agent.backends.kubernetes import checkup, images, manifest, records, service, streams, unflushed
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.capacity import is_usable
from lidc_agent.backends.kubernetes.cluster import Cluster
from lidc_agent.backends.kubernetes.following import Following, Patience, delete
from lidc_agent.backends.kubernetes.objects import Page, Part, Pod
from lidc_agent.backends.kubernetes.pods import DELETED, PodRequest, started_at
from lidc_agent.backends.options import KubernetesOptions, SlurmOptions
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import parse_duration

log = logging.getLogger(__name__)

FIRST_ANSWER_S = 5.0
CREATE_TRIES = 6
# For a user's command, if neither she nor the app's [site] names an image.
IMAGE_FOR_COMMANDS = "python:3.12-slim"
_POD_REQUEST = "plan"


def _patience_of(options: KubernetesOptions) -> Patience:
    # A cluster that scales up needs minutes to bring a node.
    schedule = options.schedule_timeout or ("20m" if options.queue else "1m")
    return Patience(*map(parse_duration, (schedule, options.pull_timeout, options.start_timeout)))


class KubernetesBackend:
    def __init__(self, options: KubernetesOptions, most: Resources, agent: str, volume: Path) -> None:
        """`agent` labels our Jobs, and `volume` is where the claim's root is on this machine."""
        self._options = options
        self._agent = agent
        self._volume = volume
        self._api = Api(options)
        self._cluster = Cluster(self._api, options, most, agent)
        self._patience = _patience_of(options)
        self._following: dict[str, Following] = {}
        self._wishes: dict[Workspace, Wish] = {}
        self._refusals: dict[Workspace, Exit] = {}
        # Attempts whose request for a Job failed, but may have made one. Each ends with this exit if it has none.
        self._doubts: dict[Workspace, Exit] = {}
        self._requests: dict[Workspace, asyncio.Task[Exit]] = {}
        # Attempts whose image may turn out to lack a shell, and the apps' images that are known to lack one.
        self._may_lack_shell: dict[Workspace, Task] = {}
        self._images_without_shell: set[str | None] = set()

    def reconfigure(self, most: Resources, slurm: SlurmOptions, kubernetes: KubernetesOptions) -> None:
        self._options, self._patience = kubernetes, _patience_of(kubernetes)
        self._cluster.reconfigure(kubernetes, most)

    def attributes(self) -> Mapping[str, str]:
        return self._cluster.attributes

    def supply(self) -> Supply:
        return self._cluster.supply

    def expect(self, bookings: frozenset[Booking]) -> None:
        self._cluster.expect(bookings)

    def locate(self, workspace: Workspace) -> Located:
        following = self._following.get(workspace.name)
        pod = following and following.pod
        return Located(pod.metadata.name, started_at(pod)) if pod else Located()

    def why_not(self, app: App) -> str | None:
        if app.service:
            host = service.host_of(app.service, self._api.namespace, self._options.cluster_domain)
            try:
                socket.getaddrinfo(host, app.service.port)
            except OSError:
                return f"the name {host} is not known here; the Service must exist, and the agent run in its cluster"
            return None
        if not (app.site.image or app.image or app.offer.runs_commands):
            return "it has no `image`, which Kubernetes needs"
        for claim, _ in visibility.binds(app):
            if claim.startswith("/") or claim == self._options.claim:
                return "on Kubernetes, each of `binds` is CLAIM:/PATH, with a claim other than the lake's"
        return None

    async def identify(self, app: App) -> str | None:
        if app.service or app.image_param:
            return None
        nodes = (node for node in self._cluster.nodes.items.values() if is_usable(node, self._options))
        return images.current(image_of(app, {}) or "", self._options.pull_policy, nodes)

    def has_run(self, workspace: Workspace, software: str) -> bool:
        if is_pinned(software):
            return True
        return any(
            status.name == manifest.CONTAINER and images.digest_in(status.image_id) == software
            for pod in self._cluster.pods.items.values()
            if pod.metadata.labels.get(manifest.ATTEMPT_LABEL) == workspace.name
            for status in pod.status.container_statuses
        )

    def isolation(self) -> Finding:
        return Finding("isolation", "ok", "jobs are isolated in pods")

    def unisolated(self, apps: Sequence[App]) -> None:
        return None

    def protects_inputs(self, app: App) -> bool:
        return True

    async def open(self, changed: Callable[[], None]) -> None:
        def supply_changed() -> None:
            for name, following in self._following.items():
                following.tell_silence(name in self._cluster.supply.silent)
            changed()

        await self._cluster.start(self._pod_changed, supply_changed, FIRST_ANSWER_S)

    async def close(self) -> None:
        for request in self._requests.values():
            request.cancel()
        await asyncio.gather(*self._requests.values(), return_exceptions=True)
        await self._cluster.close()
        await self._api.close()

    async def examine(self) -> list[Finding]:
        return [found async for found in checkup.findings(self._api, self._cluster, self._options)]

    async def open_channel(self, workspace: Workspace) -> ExecutorChannel:
        return await FolderChannel.open(workspace.tmp)

    async def launch(self, task: Task) -> None:
        if task.app.offer.runs_commands and not task.app.image:
            task = replace(task, app=replace(task.app, image=IMAGE_FOR_COMMANDS))
        try:
            await asyncio.to_thread(_prepare, task, self._cluster.limits.memory_mib(task.resources))
            if wanted := task.app.service:
                host = service.host_of(wanted, self._api.namespace, self._options.cluster_domain)
                self._requests[task.workspace] = asyncio.create_task(service.ask(task, wanted, host))
            elif manifest.needs_shell(task.app) or steps.has_steps(task):
                await self._create(task)
            elif image_of(task.app, task.values) in self._images_without_shell:
                await self._create(task, has_shell=False)
            else:
                self._may_lack_shell[task.workspace] = task
                await self._create(task)
        except (ApiError, OSError) as error:
            unsure = _may_yet_be_created(error)
            (self._doubts if unsure else self._refusals)[task.workspace] = (
                Exit("withdrawn", f"the namespace's quota is used up ({error})")
                if "exceeded quota" in str(error)
                else endings.for_the_admin(f"its Job could not be created: {error}")
            )

    async def wait(
        self, workspace: Workspace, started: Callable[[], None], queued: Callable[[str], None]
    ) -> Exit:
        task = self._may_lack_shell.pop(workspace, None)
        if refusal := self._refusals.pop(workspace, None):
            return refusal
        if request := self._requests.get(workspace):
            started()
            await asyncio.wait([request])
            del self._requests[workspace]
            return endings.CANCELLED if request.cancelled() else request.result()
        try:
            requested = decode(
                await asyncio.to_thread((workspace.root / _POD_REQUEST).read_bytes), PodRequest
            )
        except OSError:
            return endings.NO_TRACE
        if requested.service:
            return Exit("lost", "the agent restarted while the service was working on it")
        no_job = self._doubts.pop(workspace, DELETED)
        without_shell = partial(self._create_without_shell, task) if task else None
        following = Following(self._api, workspace, requested, self._patience, no_job, without_shell)
        self._following[workspace.name] = following
        following.tell_silence(workspace.name in self._cluster.supply.silent)
        if wish := self._wishes.pop(workspace, None):
            following.wish(wish)
        try:
            return await following.run(started, queued)
        finally:
            del self._following[workspace.name]

    async def cancel(self, workspace: Workspace, unless_started: bool = False) -> None:
        wish: Wish = "withdraw" if unless_started else "cancel"
        if workspace in self._requests and not unless_started:
            self._requests[workspace].cancel()
        elif following := self._following.get(workspace.name):
            following.wish(wish)
        elif self._wishes.get(workspace) != "cancel":
            self._wishes[workspace] = wish

    async def forget(self, workspace: Workspace) -> None:
        self._wishes.pop(workspace, None)
        try:
            async for trial in retrying_if(is_transient):
                with trial:
                    await self._delete_job(workspace)
        except ApiError as error:
            log.warning("could not delete the Job %s: %s", manifest.job_name(workspace), error)

    async def _delete_job(self, workspace: Workspace) -> None:
        if not await delete(self._api, "jobs", manifest.job_name(workspace)):
            # A pod may have been left when its Job went.
            selector = f"{manifest.ATTEMPT_LABEL}={workspace.name}"
            left = await self._api.call("GET", self._api.path("pods"), Page[Pod], labelSelector=selector)
            for pod in left.items:
                await delete(self._api, "pods", pod.metadata.name)

    async def _create_without_shell(self, task: Task) -> None:
        if not task.app.image_param:  # Users can name any number of images, and change what a name means.
            self._images_without_shell.add(image_of(task.app, task.values))
        await self._create(task, has_shell=False)

    async def _create(self, task: Task, has_shell: bool = True) -> None:
        """A second request for the same name makes no second Job, so one that got no answer is sent again."""
        if not has_shell:
            await asyncio.to_thread(streams.mark_merged, task.workspace)
        job = manifest.job(task, self._options, self._agent, self._volume, self._cluster.limits, has_shell)
        async for trial in retrying_if(_may_yet_be_created, CREATE_TRIES):
            with trial:
                try:
                    await self._api.call("POST", self._api.path("jobs"), Part, job)
                except ApiError as error:
                    if not (error.code == 409 and "already exists" in str(error)):
                        raise

    def _pod_changed(self, pod: Pod | None) -> None:
        if pod is None:
            for each in self._following.values():
                each.tell(None)
        elif following := self._following.get(pod.metadata.labels.get(manifest.ATTEMPT_LABEL, "")):
            following.tell(pod)


def _may_yet_be_created(error: BaseException) -> bool:
    return isinstance(error, ApiError) and (error.passing or error.code == 409)


def _prepare(task: Task, memory_mib: int) -> None:
    space, app = task.workspace, task.app
    name = app.service.name if app.service else program_name(app, "python3")
    named = " or ".join(dict.fromkeys(image_of(app, step.values) or "" for step in steps.split(task)))
    requested = PodRequest(name, named, memory_mib, task.runtime_s, bool(app.service), unflushed.boot_id())
    temporary = space.root / f"{_POD_REQUEST}.new"
    temporary.write_bytes(encode(requested))
    temporary.replace(space.root / _POD_REQUEST)
    job_script.install(space)
    records.folder(space).mkdir(exist_ok=True)
    space.create_streams()
    if app.service:
        streams.mark_merged(space)
    if app.stdout:
        (space.work / app.stdout).parent.mkdir(parents=True, exist_ok=True)
    # On NFS, the node's root is nobody, and must get through to mount what is inside.
    space.root.chmod(0o711)
    if os.getuid() == 0:
        mounted = (space.root / source for source, _ in app.mounts)
        for folder in (space.inputs, space.work, space.tmp, space.streams, records.folder(space), *mounted):
            for path in (folder, *folder.rglob("*")):
                if path.is_dir() or path.stat().st_nlink == 1:  # A file of the lake's stays the agent's.
                    os.chown(path, *manifest.account())
