"""Builds an attempt's batch/v1 Job, which passes the `restricted` Pod Security level. No I/O."""

import os
import re
from pathlib import Path
from shlex import join, quote
from typing import Any

import msgspec

from lidc_agent.apps.command import image_of, render
from lidc_agent.apps.definition import App
from lidc_agent.apps.steps import IMAGE_FOLDER
from lidc_agent.backends import containers, environment, gpus, job_script, steps, visibility
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Task, Workspace
from lidc_agent.backends.kubernetes import images, records, streams
from lidc_agent.backends.kubernetes.limits import PodLimits
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.protocol.resources import Resources

AGENT_LABEL, ATTEMPT_LABEL, NETWORK_LABEL = "lidc-agent/agent", "lidc-agent/attempt", "lidc-agent/network"
ORG_LABEL, USER_LABEL = "lidc-agent/org", "lidc-agent/user"
# On a pod that runs our script, which keeps records on the volume and begins its log with FIRST_LINE.
SCRIPT_LABEL = "lidc-agent/script"
FIRST_LINE = "lidc: the job's log begins"
CONTAINER = "job"
# A job's steps before the last are init containers, with this name and their number.
EARLIER_STEP = "job-step-"
GRACE_S = 2
STEP_PREFIX, _MESSAGE = "lidc-step-", "/dev/termination-log"
# The steps before the setup lines, at which a pod may give up.
SECOND_START, NO_RECORD = "second-start", "no-record"
SHELL = "/bin/sh"
_NOBODY = 65532
_NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES"


def job_name(workspace: Workspace) -> str:
    return f"lidc-{workspace.name}"


def account() -> tuple[int, int]:
    """The agent's own user and group, so that agent and pod can read each other's files. Never root."""
    return os.getuid() or _NOBODY, os.getgid() or _NOBODY


def needs_shell(app: App) -> bool:
    """A pod's log mixes both streams, so only the image's own shell can take stdout apart."""
    return bool(app.stdout or app.site.setup)


def job(
    task: Task, options: KubernetesOptions, agent: str, volume: Path, limits: PodLimits, has_shell: bool
) -> dict[str, Any]:
    """`volume` is where the claim's root is on this machine. `has_shell` is about the image."""
    app, (user, group), options = task.app, account(), options.under(task.booking)
    labels = {
        "app.kubernetes.io/managed-by": "lidc-agent",
        AGENT_LABEL: agent,
        ATTEMPT_LABEL: task.workspace.name,
        NETWORK_LABEL: str(app.network).lower(),
        USER_LABEL: _label_value(task.owner.rpartition("@")[0]),
        ORG_LABEL: _label_value(task.owner.rpartition("@")[2]),
    }
    folders = containers.own_folders(app, task.workspace)
    if has_shell:
        labels[SCRIPT_LABEL] = "true"
        folders.append((records.folder(task.workspace), records.INSIDE, True))
        folders.append((task.workspace.streams, streams.INSIDE, True))
    annotations = {"lidc-agent/owner": task.owner, "lidc-agent/app": str(app.offer)}
    claims = list(dict.fromkeys([options.claim, *(claim for claim, _ in visibility.binds(app))]))
    mounts = [
        {
            "name": "v0",
            "subPath": str(folder.relative_to(volume)),
            "mountPath": str(inside),
            "readOnly": not writable,
        }
        for folder, inside, writable in folders
    ] + [
        {"name": f"v{claims.index(claim)}", "mountPath": inside, "readOnly": True}
        for claim, inside in visibility.binds(app)
    ]
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [options.node]}]}
    *earlier, last = (
        _container(task, index, options, limits, has_shell) | {"volumeMounts": mounts}
        for index in range(len(steps.split(task)))
    )
    pod = {
        "restartPolicy": "Never",
        # The pod's deadline, not the Job's: it leaves out the wait in the queue, and keeps the pod and its log.
        "activeDeadlineSeconds": task.runtime_s,
        "terminationGracePeriodSeconds": GRACE_S,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": group,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": {"kubernetes.io/os": "linux"} | options.node_selector,
        "affinity": options.node
        and {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}
            }
        },
        "tolerations": msgspec.to_builtins(list(options.tolerations)),
        "priorityClassName": options.priority_class,
        # A user who names the image must not get at the owner's private ones.
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets if not app.image_param],
        "volumes": [
            {"name": f"v{n}", "persistentVolumeClaim": {"claimName": c}} for n, c in enumerate(claims)
        ],
        "initContainers": earlier,
        "containers": [last],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": job_name(task.workspace), "labels": labels, "annotations": annotations},
        "spec": {
            "backoffLimit": 0,
            "template": {
                "metadata": {
                    "labels": labels,
                    "annotations": annotations | {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
                },
                "spec": pod,
            },
        },
    }


def _container(
    whole: Task, index: int, options: KubernetesOptions, limits: PodLimits, has_shell: bool
) -> dict[str, Any]:
    parts = steps.split(whole)
    task, is_last = parts[index], index == len(parts) - 1
    app, wanted = task.app, task.resources
    argv = render(app, task.values, inputs=INSIDE.inputs, tmp=INSIDE.tmp, resources=wanted, python="python3")
    lifecycle = None
    if has_shell:
        script = _script(app, index == 0, is_last)
        if steps.has_steps(whole):
            # A step starts in its image's folder. An image that names none has /, which cannot be written to.
            script = f'[ "$PWD" = / ] || export {IMAGE_FOLDER}="$PWD"; cd {INSIDE.work}\n{script}'
        argv = [SHELL, "-c", script, "lidc-setup", *argv]
    if has_shell and is_last:
        # The node signals only the first process, which is our shell and not the program. An init container can have
        # no such hook.
        lifecycle = {"preStop": {"exec": {"command": [SHELL, "-c", "kill -TERM 1; kill -TERM -1; true"]}}}
    amounts = limits.amounts(wanted)
    env = _variables(app, wanted)
    return {
        "name": CONTAINER if is_last else f"{EARLIER_STEP}{index + 1}",
        "image": images.qualified(image_of(app, task.values) or ""),
        "imagePullPolicy": "Always"
        if app.image_param and options.pull_policy != "Never"
        else options.pull_policy,
        "command": list(map(_literal, argv)),
        "lifecycle": lifecycle,
        "workingDir": None if steps.has_steps(whole) else str(INSIDE.work),
        "env": [{"name": name, "value": _literal(value)} for name, value in env.items()],
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _variables(app: App, wanted: Resources) -> dict[str, str]:
    """NVIDIA's runtime gives a container the GPUs that a variable names, and CUDA images set that to `all`.

    A device plugin's variables replace the image's, but a pod's replace both. So a GPU job's pod must set none.
    """
    env = environment.variables(app.site, INSIDE.tmp, wanted.cpu)
    env["LANG"] = app.site.env.get("LANG", "C.UTF-8")
    env = {name: value for name, value in env.items() if name not in (_NVIDIA_DEVICES, *gpus.VARIABLES)}
    return env if wanted.gpu else env | {_NVIDIA_DEVICES: "void"}


def _script(app: App, is_first: bool, is_last: bool) -> str:
    """Until the program starts, the container's termination message names the step that it has come to.

    After that, it is the report of job.sh.
    """

    def tell(step: object) -> str:
        return f"echo {STEP_PREFIX}{step} >{_MESSAGE}"

    run_job = f'{streams.SPLIT}trap {quote(records.exit_trap(_MESSAGE, is_last))} EXIT; . "$0"'
    start_once = [
        f"if ! {records.RECORD_START}; then",
        f"if {records.HAS_START}; then {tell(SECOND_START)}; else {tell(NO_RECORD)}; fi; exit 1",
        "fi",
    ]
    lines = [
        *(start_once if is_first else ()),
        # With one pipe for both streams, the node stamps the lines in the order in which they were written.
        f"exec 2>&1; echo {quote(FIRST_LINE)}",
        "lidc_setup() {",
        *(f"{tell(number)}; eval {quote(line)} || exit" for number, line in enumerate(app.site.setup, 1)),
        ":",
        "}",
        f"lidc_setup && cd {INSIDE.work} || exit",
        f'exec {SHELL} -c {quote(run_job)} {join(job_script.isolated(app))} "$@" 7>{_MESSAGE}',
    ]
    return "\n".join(lines)


def _label_value(name: str) -> str:
    """Up to 63 letters, digits and `._-`, with a letter or digit at each end."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", name)[:63].strip("._-")


def _literal(text: str) -> str:
    """Kubernetes would replace $(NAME) by a variable's value, and $$ by $."""
    return text.replace("$", "$$")
