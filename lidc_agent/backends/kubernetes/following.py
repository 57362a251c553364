"""Follows one attempt's Job and pod until they end, and deletes them on a cancel or a time-out."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Wish, Workspace
from lidc_agent.backends.kubernetes import logs, pods
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.manifest import ATTEMPT_LABEL, job_name
from lidc_agent.backends.kubernetes.objects import Event, Job, Object, Page, Part, Pod
from lidc_agent.backends.kubernetes.pods import PodRequest
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
# A pod that is still there this long after its deletion is on a node that is out of touch.
DELETION_PATIENCE_S = 120.0


@dataclass(frozen=True)
class Patience:
    schedule_s: float
    pull_s: float
    start_s: float


class Following:
    def __init__(
        self,
        api: Api,
        workspace: Workspace,
        requested: PodRequest,
        patience: Patience,
        no_job: Exit,
        create_without_shell: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._api = api
        self._workspace = workspace
        self._name = job_name(workspace)
        self._requested = requested
        self._patience = patience
        self._no_job = no_job
        self._create_without_shell = create_without_shell
        self._replaced_uid: str | None = None
        self._tasks = Tasks()
        self._news = asyncio.Event()
        self._pod: Pod | None = None
        self._wish: Wish | None = None
        # The exit to report, once we have decided to end the attempt.
        self._verdict: Exit | None = None
        self._since: dict[str, float] = {}
        self._queued_for = ""

    def tell(self, pod: Pod | None) -> None:
        """Take the pod's latest state, even if it is deleted. None means that we must ask the server ourselves."""
        if not (pod and pod.metadata.uid == self._replaced_uid):
            self._pod = pod
            self._news.set()

    def wish(self, wish: Wish) -> None:
        self._wish = "cancel" if self._wish == "cancel" else wish
        self._news.set()

    async def run(self, started: Callable[[], None], queued: Callable[[str], None]) -> Exit:
        has_started, told, last = False, "", None
        try:
            while True:
                self._news.clear()
                try:
                    last = (pod := self._pod or await self._find_pod()) or last
                    if pod and await self._replace_if_without_shell(pod):
                        last = None
                        continue
                    if pod and not has_started and pods.has_started(pod):
                        has_started = True
                        started()
                        self._tasks.start(self._copy_log(pod))
                    if ended := await (self._with_pod(pod) if pod else self._without_pod(last)):
                        break
                except ApiError as error:
                    log.debug("job %s: %s", self._name, error)
                if self._queued_for != told and not (has_started or self._verdict):
                    queued(told := self._queued_for)
                quiet = (
                    has_started
                    and self._pod
                    and not (self._verdict or self._wish or self._since.get("deleted"))
                )
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), None if quiet else LOOK_EVERY_S)
        finally:
            await self._tasks.close()
        if last and has_started:
            await self._finish_log(last)
            return replace(ended, ran_s=pods.ran_s(last))
        return ended

    def _lasted(self, what: str) -> float:
        return monotonic() - self._since.setdefault(what, monotonic())

    async def _find_pod(self) -> Pod | None:
        selector = f"{ATTEMPT_LABEL}={self._workspace.name}"
        found = await self._api.call("GET", self._api.path("pods"), Page[Pod], labelSelector=selector)
        self._pod = self._pod or next(iter(found.items), None)
        return self._pod

    async def _replace_if_without_shell(self, pod: Pod) -> bool:
        """Only starting an image shows whether it has a shell. If it has none, nothing ran, so we replace the Job."""
        if self._verdict or not (self._create_without_shell and pods.lacks_shell(pod)):
            return False
        self._replaced_uid, self._pod = pod.metadata.uid, None
        await self._delete("jobs", self._name, propagationPolicy="Foreground")
        while await self._exists():
            await asyncio.sleep(0.2)
        create, self._create_without_shell = self._create_without_shell, None
        self._since.clear()
        await create()
        return True

    async def _with_pod(self, pod: Pod) -> Exit | None:
        if ended := pods.ending(pod, self._requested):
            # The node kills a pod at its deadline, and only then says why.
            killed = ended.exit_code and self._requested.runtime_s and not pod.ended
            return None if killed and self._lasted("killed") < 10 else self._verdict or ended
        if pod.metadata.deletion_timestamp:
            if not pod.spec.node_name or self._lasted("deleted") > DELETION_PATIENCE_S:
                return self._verdict or pods.interference(pod)
            self._pod = None  # Its removal by force would leave no other trace.
            return None
        if self._wish == "cancel":
            self._verdict = endings.CANCELLED
        elif not self._verdict and not pod.spec.node_name:
            return await self._unscheduled(pod)
        elif not self._verdict and not pods.has_started(pod):
            await self._starting(pod)
        if self._wish == "withdraw":
            self._wish = None
        if self._verdict:
            await self._delete("jobs", self._name)
            await self._delete("pods", pod.metadata.name)
        return None

    async def _unscheduled(self, pod: Pod) -> Exit | None:
        refused = pod.status.condition("PodScheduled", "False")
        if refused:
            self._queued_for = f"no node can take it now ({refused.message.partition(' preemption:')[0]})"
        overdue = self._lasted("unscheduled") > self._patience.schedule_s
        if not (self._wish or overdue):
            return None
        # The server refuses this if the pod has changed since we saw it. So a deleted pod never had a node.
        precondition = {"resourceVersion": pod.metadata.resource_version}
        self._pod = None
        if not await self._delete("pods", pod.metadata.name, preconditions=precondition):
            return None
        if self._wish:
            return endings.WITHDRAWN
        return Exit("lost", f"it could not be scheduled: {self._queued_for or 'no scheduler took it up'}")

    async def _starting(self, pod: Pod) -> None:
        waiting = pods.state_of(pod).waiting
        reason = waiting.reason if waiting else ""
        failing_s = self._lasted("failing") if reason in pods.FAILING else -math.inf
        if (
            reason in pods.NO_PULL
            or failing_s > self._patience.pull_s
            or self._lasted("starting") > self._patience.start_s
        ):
            self._verdict = pods.unstartable(pod, self._requested, await self._warning(pod))

    async def _without_pod(self, last: Pod | None) -> Exit | None:
        if last:
            return self._verdict or pods.interference(last) or pods.DELETED
        try:
            job = await self._api.call("GET", self._api.path("jobs", self._name), Job)
        except ApiError as error:
            if error.code != 404:
                raise
            # The pod is looked for once more: the Job may have made it just before it went.
            return None if await self._find_pod() else self._verdict or self._no_job
        if job.status.condition("Failed") or job.status.condition("Complete"):
            return None if await self._find_pod() else pods.DELETED
        refusal = await self._warning(job) if self._lasted("podless") >= LOOK_EVERY_S else ""
        over_quota = "exceeded quota" in refusal
        if over_quota:
            self._queued_for = (
                f"the namespace's quota is used up ({refusal[refusal.index('exceeded quota') :]})"
            )
        if self._wish:
            ending = endings.CANCELLED if self._wish == "cancel" else endings.WITHDRAWN
        elif self._lasted("podless") > (self._patience.schedule_s if over_quota or not refusal else 3):
            cause = f"Kubernetes made no pod for it: {refusal or 'its Job controller does not say why'}"
            ending = Exit("withdrawn", self._queued_for) if over_quota else endings.for_the_admin(cause)
        else:
            return None
        # Without the Job, no pod can come. One that came meanwhile is left, to be followed as any other.
        await self._delete("jobs", self._name, propagationPolicy="Orphan")
        while await self._exists():
            await asyncio.sleep(0.2)
        return None if await self._find_pod() else ending

    async def _exists(self) -> bool:
        selector = f"metadata.name={self._name}"
        return bool(
            (await self._api.call("GET", self._api.path("jobs"), Page[Job], fieldSelector=selector)).items
        )

    async def _delete(self, kind: str, name: str, **options: object) -> bool:
        return await delete(self._api, kind, name, **options)

    async def _warning(self, about: Object) -> str:
        selector = f"involvedObject.uid={about.metadata.uid},type=Warning"
        with suppress(ApiError):
            events = await self._api.call(
                "GET", self._api.path("events"), Page[Event], fieldSelector=selector
            )
            return "".join(event.message[:1000] for event in events.items[-1:])
        return ""

    async def _copy_log(self, pod: Pod) -> None:
        while True:
            with suppress(ApiError, OSError):
                await logs.copy(self._api, pod.metadata.name, self._workspace, follow=True)
            await asyncio.sleep(LOOK_EVERY_S)

    async def _finish_log(self, pod: Pod) -> None:
        with suppress(ApiError, OSError):
            async for trial in retrying_if(is_transient, tries=3, first_pause_s=LOOK_EVERY_S):
                with trial:
                    await logs.copy(self._api, pod.metadata.name, self._workspace, follow=False)


async def delete(api: Api, kind: str, name: str, **options: object) -> bool:
    """False if it was gone already, or a precondition does not hold."""
    try:
        await api.call("DELETE", api.path(kind, name), Part, {"propagationPolicy": "Background"} | options)
    except ApiError as error:
        if error.code not in (404, 409):
            raise
        return False
    return True
