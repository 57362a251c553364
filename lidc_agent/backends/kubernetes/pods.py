"""What a pod's status means for its attempt. No I/O."""

from collections.abc import Iterable
from dataclasses import replace

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit
from lidc_agent.backends.kubernetes.manifest import (
    CONTAINER,
    EARLIER_STEP,
    NO_RECORD,
    SCRIPT_LABEL,
    SECOND_START,
    SHELL,
    STEP_PREFIX,
)
from lidc_agent.backends.kubernetes.objects import ContainerState, ContainerStatus, Event, Job, Node, Pod
from lidc_agent.protocol.codec import Model

DELETED = Exit("lost", "its admin deleted its Job or its pod", by_admin=True)
# Nothing says who removed it. Kubernetes itself does when a node is deleted.
VANISHED = Exit("lost", "its pod is gone, and left no result")
NO_PULL = ("ErrImageNeverPull", "InvalidImageName")
# Reasons for which a container waits, while its node keeps trying.
PULL_FAILING = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
)
CREATE_FAILING = ("CreateContainerConfigError", "CreateContainerError")
_NEVER_RAN = ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")
_GAVE_UP = (STEP_PREFIX + SECOND_START, STEP_PREFIX + NO_RECORD)


class PodRequest(Model, frozen=True):
    """What the pod was asked to run. It is kept in the workspace, to explain an ending after a restart."""

    program: str
    image: str
    memory_mib: int
    runtime_s: int | None
    service: bool = False
    # That of the agent's machine at the launch, or empty if it is not known.
    boot_id: str = ""


def reached(pod: Pod) -> list[ContainerStatus]:
    """Our containers, up to the one that the pod has come to. An admission webhook may have added others."""
    earlier = [c for c in pod.status.init_container_statuses if c.name.startswith(EARLIER_STEP)]
    earlier.sort(key=lambda container: (len(container.name), container.name))
    for count, container in enumerate(earlier, 1):
        ended = container.state.terminated
        if not ended or ended.exit_code or ended.reason == "OOMKilled":
            return earlier[:count]
    last = (c for c in pod.status.container_statuses if c.name == CONTAINER)
    return [*earlier, next(last, ContainerStatus(CONTAINER))]


def state_of(pod: Pod) -> ContainerState:
    return reached(pod)[-1].state


def has_started(pod: Pod) -> bool:
    return has_run(reached(pod)[0].state)


def awaits_container(pod: Pod) -> bool:
    """Whether the job, or its next step, has yet to start."""
    return not has_run(state_of(pod))


def has_run(state: ContainerState) -> bool:
    if ended := state.terminated:
        return ended.reason not in _NEVER_RAN and ended.message.strip() not in _GAVE_UP
    return state.running is not None


def runs_our_script(pod: Pod) -> bool:
    return SCRIPT_LABEL in pod.metadata.labels


def is_silent(pod: Pod, node: Node | None) -> bool:
    """Whether its node is not ready, so that its status may be out of date. `node` is None if we cannot see it."""
    if pod.ended or not pod.spec.node_name:
        return False
    if node:
        return node.status.condition("Ready") is None
    # The control plane marks such a node's pods as not ready. Unlike the node itself, it gives no reason.
    unready = pod.status.condition("Ready", "False")
    return bool(unready and not unready.reason and pod.status.condition("ContainersReady"))


def is_pulling(events: Iterable[Event]) -> bool:
    """Whether a pull has begun and not failed. Meanwhile the pod's status still shows the previous failure."""
    unfailed = 0
    for event in events:
        if event.reason == "Pulling":
            unfailed += event.count
        elif event.reason == "Failed" and "Failed to pull image" in event.message:
            unfailed -= event.count
    return unfailed > 0


def lacks_shell(pod: Pod) -> bool:
    """containerd ends such a container, and CRI-O keeps it waiting."""
    state = state_of(pod)
    failure = state.terminated or state.waiting
    reasons = ("StartError", "ContainerCannotRun", "CreateContainerError")
    return bool(failure and failure.reason in reasons and SHELL in failure.message)


def ran_s(pod: Pod) -> float:
    """How long the program ran, to the second, or 0 if its node has not said."""
    began, ended = started_at(pod), ended_at(pod)
    return max(0.0, ended - began) if began and ended else 0.0


def started_at(pod: Pod) -> float | None:
    first = reached(pod)[0].state
    phase = first.running or first.terminated
    return phase.started_at.timestamp() if phase and phase.started_at else None


def ended_at(pod: Pod) -> float | None:
    ended = state_of(pod).terminated
    return ended.finished_at.timestamp() if ended and ended.finished_at else None


def has_run_since(pod: Pod, since: float) -> bool:
    """Whether one of its containers has been running ever since then. None does so through a restart of its node."""
    running = (status.state.running for status in pod.status.container_statuses)
    return any(phase and phase.started_at and phase.started_at.timestamp() <= since for phase in running)


def interference(pod: Pod) -> Exit | None:
    """The exit if the cluster is stopping the pod. The program may then exit with 0, yet has not succeeded."""
    if pod.status.reason == "Evicted":
        return Exit("lost", f"its node evicted it: {pod.status.message}")
    if disruption := pod.status.condition("DisruptionTarget"):
        verb = "preempted for a pod of higher priority" if "Preemption" in disruption.reason else "evicted"
        return Exit("lost", f"it was {verb}, which is no fault of the job ({disruption.message})")
    if not pod.metadata.deletion_timestamp:
        return None
    return DELETED if pod.spec.node_name else replace(DELETED, outcome="withdrawn")


def is_resumed_since_deletion(job: Job, pod: Pod) -> bool:
    """A queue may resume a Job while the pod that its suspension deleted is still shutting down."""
    resumed, metadata = job.status.condition("Suspended", "False"), pod.metadata
    if not (resumed and resumed.last_transition_time and metadata.deletion_timestamp):
        return False
    deleted_at = metadata.deletion_timestamp.timestamp() - metadata.deletion_grace_period_seconds
    return resumed.last_transition_time.timestamp() >= deleted_at


def ending(pod: Pod, requested: PodRequest) -> Exit | None:
    """None while the program runs, or has yet to."""
    ended = state_of(pod).terminated
    if not (pod.ended or ended):
        return None
    if lost := interference(pod):
        return lost
    if pod.status.reason == "DeadlineExceeded":
        if has_started(pod):
            return endings.out_of_time(requested.runtime_s)
        cause = f"the image {requested.image} is slow to pull, or cannot be pulled"
        return Exit("lost", f"its time limit passed before its container started, as when {cause}")
    if ended is None or ended.reason == "ContainerStatusUnknown":
        cause = f"{pod.status.reason}: {pod.status.message}" if pod.status.reason else "its container is gone"
        return Exit("lost", f"its node stopped it ({cause})")
    if ended.reason == "OOMKilled":
        return endings.out_of_memory(requested.memory_mib)
    if ended.reason in _NEVER_RAN:
        return endings.for_the_admin(
            f"{requested.program} could not be started in {requested.image}: {ended.message}"
        )
    if ended.reason == "Unknown":
        return Exit("lost", "its node restarted while it ran")
    if ended.message.startswith(STEP_PREFIX):
        step = ended.message.removeprefix(STEP_PREFIX).strip()
        if step == SECOND_START:
            return Exit(
                "lost", "Kubernetes interrupted it, and its second pod was kept from starting it again"
            )
        if step == NO_RECORD:
            return endings.for_the_admin("its pod could not write to the volume")
        return endings.for_the_admin(endings.setup_failure(requested.program, step, ended.exit_code))
    return endings.exited(requested.program, ended.exit_code, ended.message)


def unstartable(pod: Pod, requested: PodRequest, warning: str) -> Exit:
    waiting = state_of(pod).waiting
    cause = warning or (waiting and (waiting.message or waiting.reason)) or "its node does not say why"
    if waiting and waiting.reason in NO_PULL + PULL_FAILING:
        return endings.for_the_admin(
            f"the image {requested.image} could not be pulled: {waiting.message or cause}"
        )
    return endings.for_the_admin(f"its container did not start: {cause}")
