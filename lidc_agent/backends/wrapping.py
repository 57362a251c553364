"""What stands between a backend and a program on a shared filesystem: setup lines, the sandbox, Apptainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.apps.command import image_of, render
from lidc_agent.apps.definition import App
from lidc_agent.backends import containers, environment, job_script
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Task, Workspace


@dataclass(frozen=True)
class Wrapping:
    # The cluster's own lines, which come before each app's.
    setup: tuple[str, ...] = ()
    sandbox: bool = False
    # The agent's folders, which a sandboxed job must not see.
    hidden: tuple[Path, ...] = ()
    # For the apps that have an image.
    apptainer: bool = False

    def is_needed(self, app: App) -> bool:
        return bool(self.setup_of(app)) or self.isolates(app)

    def isolates(self, app: App) -> bool:
        return self.sandbox or self.uses_image(app)

    def uses_image(self, app: App) -> bool:
        return self.apptainer and bool(app.site.image or app.image)

    def uses_sandbox(self, app: App) -> bool:
        return self.sandbox and not self.uses_image(app)

    def setup_of(self, app: App) -> tuple[str, ...]:
        return (*self.setup, *app.site.setup)

    def command(self, task: Task, progress: Path, tmp: Path, with_job_script: bool = False) -> list[str]:
        """The shell in it writes its steps to `progress`, which must exist when it starts.

        `tmp` is the path by which the temporary folder is reached without isolation. Where no supervisor
        watches the job, it needs the `job_script`.
        """
        app, outside = task.app, Workspace(task.workspace.root.absolute())
        inputs, seen_tmp = (INSIDE.inputs, INSIDE.tmp) if self.isolates(app) else (outside.inputs, tmp)
        python = {"python": "python3"} if self.uses_image(app) else {}
        argv = render(app, task.values, inputs=inputs, tmp=seen_tmp, resources=task.resources, **python)
        if self.uses_image(app):
            image = image_of(app, task.values) or ""
            apptainer = containers.apptainer(app, image, outside, task.resources.gpu)
            argv = [*job_script.with_apptainer(app, outside, apptainer), *argv]
        elif with_job_script:
            script = job_script.isolated(app) if self.sandbox else job_script.on_host(app, outside)
            argv = [environment.HOST_SHELL, *script, *argv]
        return self.around(argv, task, progress, tmp)

    def around(
        self, argv: Sequence[str], task: Task, progress: Path, tmp: Path, dry_run: bool = False
    ) -> list[str]:
        """Setup lines run inside the sandbox, but outside Apptainer, which they may have to load."""
        app, cpus, outside = task.app, task.resources.cpu, Workspace(task.workspace.root.absolute())
        sandboxed = self.uses_sandbox(app)
        seen = INSIDE if sandboxed else outside
        env = environment.agents_path() | environment.variables(
            app.site, INSIDE.tmp if sandboxed else tmp, cpus
        )
        if self.uses_image(app):
            env |= containers.apptainer_variables(environment.variables(app.site, INSIDE.tmp, cpus))
        shell = environment.after_setup(
            argv, self.setup_of(app), env, work=seen.work, progress=seen.root / progress.name, dry_run=dry_run
        )
        if not sandboxed:
            return shell
        return [*containers.bubblewrap(app, outside, progress, task.resources.gpu, self.hidden), *shell]
