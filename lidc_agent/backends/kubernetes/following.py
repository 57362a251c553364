"""Follows one attempt's Job and pod until they end, and deletes them on a cancel or a time-out."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Wish, Workspace
from lidc_agent.backends.kubernetes import logs, pods, records, unflushed
from lidc_agent.backends.kubernetes.api import Api, ApiError, is_transient, retrying_if
from lidc_agent.backends.kubernetes.manifest import ATTEMPT_LABEL, job_name
from lidc_agent.backends.kubernetes.objects import Event, Job, Object, Page, Part, Pod
from lidc_agent.backends.kubernetes.pods import PodRequest
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
LOOK_AT_PULL_EVERY_S = 5.0
JOB_LAG_S = 5.0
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
        self._step = 1
        self._queued_for = ""
        self._is_silent = False

    @property
    def pod(self) -> Pod | None:
        return self._pod

    def tell(self, pod: Pod | None) -> None:
        """Take the pod's latest state, even if it is deleted. None means that we must ask the server ourselves."""
        if not (pod and pod.metadata.uid == self._replaced_uid):
            self._pod = pod
            self._news.set()

    def tell_silence(self, is_silent: bool) -> None:
        """Whether the pod's node is out of touch."""
        if is_silent != self._is_silent:
            self._is_silent = is_silent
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
                    and not pods.awaits_container(self._pod)
                    and not (self._verdict or self._wish or self._is_silent or self._since.get("deleted"))
                )
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), None if quiet else LOOK_EVERY_S)
        finally:
            await self._tasks.close()
        if ended.outcome in ("lost", "withdrawn"):
            ended = await self._by_records(ended, last)
        has_result = ended.exit_code is not None
        if has_result and not has_started:
            started()
        has_whole_log = (
            last and pods.has_started(last) and not self._is_silent and await self._finish_log(last)
        )
        if has_result and not has_whole_log:
            with suppress(OSError):
                await asyncio.to_thread(logs.note, self._workspace, logs.CUT_SHORT)
        used = await asyncio.to_thread(records.used, self._workspace)
        ended = replace(ended, backend_id=last.metadata.name if last else self._name, used=used)
        if last and has_started and pods.ran_s(last):
            ended = replace(ended, ran_s=pods.ran_s(last), ended_at=pods.ended_at(last))
        if ended.outcome != "succeeded" or await asyncio.to_thread(records.has_flushed, self._workspace):
            return ended
        return await unflushed.confirm(self._api, self._workspace, self._requested, ended, last)

    async def _by_records(self, ended: Exit, last: Pod | None) -> Exit:
        """Kubernetes knows of no result, or of no start. The volume may know better."""
        if recorded := await self._recorded():
            return recorded
        if ended.outcome == "withdrawn" and await asyncio.to_thread(records.has_started, self._workspace):
            ended = pods.DELETED if ended.by_admin else pods.VANISHED
        if ended.by_admin and last is None and await asyncio.to_thread(records.is_forbidden, self._workspace):
            return endings.WITHDRAWN  # It was we who deleted it, before a restart.
        if ended.by_admin and await self._was_suspended(last):
            return Exit(ended.outcome, "its Job was suspended, as when a queue preempts it")
        return ended

    async def _was_suspended(self, pod: Pod | None) -> bool:
        """The Job controller then deletes the pod, just as a person would."""
        with suppress(ApiError):
            job = await self._api.call("GET", self._api.path("jobs", self._name), Job)
            return job.spec.suspend or (pod is not None and pods.is_resumed_since_deletion(job, pod))
        return False

    async def _recorded(self) -> Exit | None:
        return await asyncio.to_thread(records.ending, self._workspace, self._requested.program)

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
        if self._is_silent:
            return await self._on_silent_node(pod)
        if pod.metadata.deletion_timestamp:
            if not pod.spec.node_name or self._lasted("deleted") > DELETION_PATIENCE_S:
                return self._verdict or pods.interference(pod)
            self._pod = None  # Its removal by force would leave no other trace.
            return None
        if self._wish and not self._verdict and pod.spec.node_name and await self._forbid_start(pod):
            self._verdict = endings.WITHDRAWN
        elif self._wish == "cancel" and pod.spec.node_name:
            self._verdict = self._verdict or endings.CANCELLED
        elif not self._verdict and not pod.spec.node_name:
            return await self._unscheduled(pod)
        elif not self._verdict and pods.awaits_container(pod):
            await self._starting(pod)
        if self._wish == "withdraw":
            self._wish = None
        if self._verdict:
            await self._delete("jobs", self._name)
            await self._delete("pods", pod.metadata.name)
        return None

    async def _on_silent_node(self, pod: Pod) -> Exit | None:
        """The program may be running, so the job's lease decides how long to wait, unless Kubernetes gives up first.

        No one will confirm the pod's deletion. If the node returns, it kills the pod.
        """
        self._since.pop("starting", None)
        ended = endings.CANCELLED if self._wish == "cancel" else self._verdict or await self._recorded()
        if not ended and await self._forbid_start(pod):
            ended = Exit("withdrawn", "its node stopped being ready before it started")
        if not ended and pod.metadata.deletion_timestamp:
            ended = Exit(
                "lost", "its node was not ready, and Kubernetes gave up its pod; the outcome is unknown"
            )
        if ended:
            self._verdict = ended
            await self._delete("jobs", self._name)
            await self._delete("pods", pod.metadata.name)
        return ended

    async def _forbid_start(self, pod: Pod) -> bool:
        if pods.has_started(pod) or not pods.runs_our_script(pod):
            return False
        return await asyncio.to_thread(records.forbid_start, self._workspace)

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
        if (step := len(pods.reached(pod))) != self._step:  # Each step has the whole time to start.
            self._step = step
            for what in ("starting", "failing to create", "failing to pull"):
                self._since.pop(what, None)
        waiting = pods.state_of(pod).waiting
        reason = waiting.reason if waiting else ""
        if (
            reason in pods.NO_PULL
            or (reason in pods.PULL_FAILING and await self._keeps_failing_to_pull(pod))
            or (reason in pods.CREATE_FAILING and self._lasted("failing to create") > self._patience.pull_s)
            or self._lasted("starting") > self._patience.start_s
        ):
            self._verdict = pods.unstartable(pod, self._requested, await self._warning(pod))

    async def _keeps_failing_to_pull(self, pod: Pod) -> bool:
        """A pull that is under way is left to finish, for as long as the pod may take to start."""
        if self._lasted("failing to pull") <= self._patience.pull_s:
            return False
        if "seen pulling" in self._since and self._lasted("seen pulling") < LOOK_AT_PULL_EVERY_S:
            return False
        if not pods.is_pulling(await self._events(pod)):
            return True
        self._since["seen pulling"] = monotonic()
        return False

    async def _without_pod(self, last: Pod | None) -> Exit | None:
        if last and (ended := self._verdict or pods.interference(last)):
            return ended
        try:
            job = await self._api.call("GET", self._api.path("jobs", self._name), Job)
        except ApiError as error:
            if error.code != 404:
                raise
            # The pod is looked for once more: the Job may have made it just before it went.
            return (
                None if await self._find_pod() else self._verdict or (pods.DELETED if last else self._no_job)
            )
        if job.status.condition("Complete"):
            return None if await self._find_pod() else await self._recorded() or self._completed(job)
        if job.status.condition("Failed"):
            return None if await self._find_pod() else pods.VANISHED
        has_started = await asyncio.to_thread(records.has_started, self._workspace)
        if last or has_started:
            # The Job may be about to say how its pod ended.
            return pods.VANISHED if self._lasted("gone") > JOB_LAG_S else None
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

    def _completed(self, job: Job) -> Exit:
        ended, began_at, ended_at = (
            endings.exited(self._requested.program, 0),
            job.status.start_time,
            job.status.completion_time,
        )
        if not (began_at and ended_at):
            return ended
        return replace(ended, ran_s=(ended_at - began_at).total_seconds(), ended_at=ended_at.timestamp())

    async def _exists(self) -> bool:
        selector = f"metadata.name={self._name}"
        return bool(
            (await self._api.call("GET", self._api.path("jobs"), Page[Job], fieldSelector=selector)).items
        )

    async def _delete(self, kind: str, name: str, **options: object) -> bool:
        return await delete(self._api, kind, name, **options)

    async def _warning(self, about: Object) -> str:
        with suppress(ApiError):
            warnings = [event for event in await self._events(about) if event.type == "Warning"]
            return warnings[-1].message[:1000] if warnings else ""
        return ""

    async def _events(self, about: Object) -> list[Event]:
        selector = f"involvedObject.uid={about.metadata.uid}"
        try:
            return (
                await self._api.call("GET", self._api.path("events"), Page[Event], fieldSelector=selector)
            ).items
        except ApiError as error:
            if error.passing:
                raise
            return []

    async def _copy_log(self, pod: Pod) -> None:
        while True:
            with suppress(ApiError, OSError):
                await logs.copy(self._api, self._pod or pod, self._workspace, follow=True)
            await asyncio.sleep(LOOK_EVERY_S)

    async def _finish_log(self, pod: Pod) -> bool:
        with suppress(ApiError, OSError):
            async for trial in retrying_if(is_transient, tries=3, first_pause_s=LOOK_EVERY_S):
                with trial:
                    return await logs.copy(self._api, pod, self._workspace, follow=False)
        return False


async def delete(api: Api, kind: str, name: str, **options: object) -> bool:
    """False if it was gone already, or a precondition does not hold."""
    try:
        await api.call("DELETE", api.path(kind, name), Part, {"propagationPolicy": "Background"} | options)
    except ApiError as error:
        if error.code not in (404, 409):
            raise
        return False
    return True
