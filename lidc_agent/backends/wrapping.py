"""Wraps a program's command in its setup lines, sandbox or Apptainer image, for the local and Slurm backends."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import join

from lidc_agent.apps.command import image_of, render
from lidc_agent.apps.definition import App
from lidc_agent.backends import containers, environment, gpus, job_script, steps
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Exit, Task, Workspace
from lidc_agent.backends.isolation import Isolation, Mechanism, landlock_words
from lidc_agent.backends.local.landlock import Rules
from lidc_agent.backends.visibility import View, Visibility
from lidc_agent.protocol.terms import Unisolated


@dataclass(frozen=True)
class Wrapping:
    # The cluster's own lines, which come before each app's.
    setup: tuple[str, ...] = ()
    isolation: Isolation = field(default_factory=Isolation)
    visibility: Visibility = field(default_factory=lambda: Visibility(()))
    # For the apps that have an image.
    apptainer: bool = False

    def using(self, mechanism: Mechanism) -> "Wrapping":
        return replace(self, isolation=replace(self.isolation, mechanism=mechanism))

    def is_needed(self, app: App) -> bool:
        return bool(self.setup_of(app)) or self.uses_image(app) or self.uses_sandbox(app)

    def has_own_mounts(self, app: App) -> bool:
        """Whether the job has a mount namespace. Its folders are then under /job, and it can touch no other file."""
        return self.uses_image(app) or self.isolation.mechanism == "bubblewrap"

    def uses_image(self, app: App) -> bool:
        return self.apptainer and bool(app.site.image or app.image)

    def uses_sandbox(self, app: App) -> bool:
        """Whether the job runs under bubblewrap or Landlock."""
        return self.isolation.mechanism != "none" and not self.uses_image(app)

    def setup_of(self, app: App) -> tuple[str, ...]:
        return (*self.setup, *app.site.setup)

    def view_of(self, app: App, refresh: bool = False) -> View:
        return self.visibility.of(app, self.setup_of(app), refresh)

    def unisolated(self, apps: Sequence[App]) -> Unisolated | None:
        if not self.isolation.is_owner_only:
            return None
        names = tuple(app.offer.name for app in apps if not self.uses_image(app))
        return Unisolated(names, self.isolation.owner)

    def refusal(self, task: Task) -> Exit | None:
        """Refuse a job that cannot be isolated. Our terms exclude it, but it may date from before a restart."""
        if self.isolation.is_owner_only and not self.uses_image(task.app):
            return (
                None
                if task.owner == str(self.isolation.owner)
                else Exit("withdrawn", "it cannot isolate jobs")
            )
        return None

    def command(
        self, task: Task, progress: Path, tmp: Path, with_job_script: bool = False, keeps_stdin: bool = False
    ) -> list[str]:
        """The wrapped command. Its shell writes each step to `progress`, which must exist when it starts.

        `tmp` is the path by which the temporary folder is reached by a job without mounts of its own. Where
        no supervisor watches the job, it needs the `job_script`. The caller passes the result to
        `confined`, or applies `landlock_rules` itself if the job has no GPU. Under Apptainer the job script
        takes standard input for another use, so a command that `keeps_stdin` runs without it.
        """
        app, outside = task.app, Workspace(task.workspace.root.absolute())
        inputs, seen_tmp = (INSIDE.inputs, INSIDE.tmp) if self.has_own_mounts(app) else (outside.inputs, tmp)
        if steps.has_steps(task) and self.uses_image(app):
            in_turn = 'for lidc_step; do (eval "$lidc_step") || exit; done'
            commands = (join(_in_apptainer(step, outside)) for step in steps.split(task))
            argv = [environment.HOST_SHELL, "-c", in_turn, "lidc-steps", *commands]
        elif self.uses_image(app):
            argv = _in_apptainer(task, outside, keeps_stdin)
        else:
            argv = render(app, task.values, inputs=inputs, tmp=seen_tmp, resources=task.resources)
        if with_job_script and not self.uses_image(app):
            script = (
                job_script.isolated(app) if self.has_own_mounts(app) else job_script.on_host(app, outside)
            )
            argv = [environment.HOST_SHELL, *script, *argv]
        has_gpus = task.resources.gpu > 0
        restore = gpus.restoring_lines(has_gpus, self.uses_image(app))
        return self._around(
            argv, task, progress, tmp, [gpus.OWN_DEVICES] if has_gpus else [], restore=restore
        )

    def confined(self, command: list[str], task: Task, progress: Path) -> list[str]:
        """Put a `command` under Landlock if it needs that, and hold it to the GPUs that its environment names."""
        if rules := self.landlock_rules(task, progress):
            command = [*landlock_words(rules), *command]
        if not task.resources.gpu:
            return command
        if not self.uses_image(task.app):
            return [*gpus.confining_words(self.isolation.mechanism), *command]
        empty_file = task.workspace.root.absolute() / "no-gpu"
        empty_file.touch()
        return [*gpus.confining_words("apptainer", containers.apptainer_cover(empty_file)), *command]

    def probe(self, argv: Sequence[str], task: Task, progress: Path, dry_run: bool) -> list[str]:
        """The whole command that tries an app's setup lines. It is no job, so no GPU is assigned or hidden."""
        devices = gpus.every_device() if task.resources.gpu else []
        options = [word for device in devices for word in ("--dev-bind-try", device, device)]
        command = self._around(argv, task, progress, task.workspace.tmp, options, dry_run=dry_run)
        if rules := self.landlock_rules(task, progress):
            return [*landlock_words(rules._replace(devices=[*rules.devices, *devices])), *command]
        return command

    def _around(
        self,
        argv: Sequence[str],
        task: Task,
        progress: Path,
        tmp: Path,
        devices: Sequence[str],
        *,
        restore: str = "",
        dry_run: bool = False,
    ) -> list[str]:
        """Setup lines run inside the sandbox, but outside Apptainer, which they may have to load."""
        app, cpus, outside = task.app, task.resources.cpu, Workspace(task.workspace.root.absolute())
        in_bubblewrap = self.uses_sandbox(app) and self.has_own_mounts(app)
        seen = INSIDE if in_bubblewrap else outside
        env = environment.agents_path() | environment.variables(
            app.site, INSIDE.tmp if in_bubblewrap else tmp, cpus
        )
        if self.uses_image(app):
            env = containers.apptainer_scratch(outside) | env
            env |= containers.apptainer_variables(environment.variables(app.site, INSIDE.tmp, cpus))
        shell = environment.after_setup(
            argv,
            self.setup_of(app),
            env,
            work=seen.work,
            progress=seen.root / progress.name,
            dry_run=dry_run,
            restore=restore,
        )
        if not in_bubblewrap:
            return shell
        return [*containers.bubblewrap(app, outside, progress, devices, self.view_of(app)), *shell]

    def landlock_rules(self, task: Task, progress: Path) -> Rules | None:
        """None unless the job runs under Landlock."""
        app, space = task.app, Workspace(task.workspace.root.absolute())
        if self.has_own_mounts(app) or not self.uses_sandbox(app):
            return None
        devices = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom")]
        if task.resources.gpu:
            # CUDA names its threads through /proc. For root, that would open the kernel's settings too.
            devices += ["/proc"] if os.geteuid() else []
        return Rules(
            readable=[*self.view_of(app).readable, "/proc", str(space.inputs)],
            writable=[str(space.work), str(space.tmp)],
            devices=[*devices, str(progress)],
            network=app.network,
            inputs=str(space.inputs),
        )


def _in_apptainer(task: Task, outside: Workspace, keeps_stdin: bool = False) -> list[str]:
    app, wanted = task.app, task.resources
    argv = render(app, task.values, inputs=INSIDE.inputs, tmp=INSIDE.tmp, resources=wanted, python="python3")
    apptainer = containers.apptainer(app, image_of(app, task.values) or "", outside, wanted.gpu)
    return [*(apptainer if keeps_stdin else job_script.with_apptainer(app, outside, apptainer)), *argv]
