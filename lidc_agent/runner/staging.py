"""Gets an accepted attempt ready for its launch: finds its app, creates its workspace, and brings its files."""

import asyncio
from collections.abc import Callable, Sequence

from lidc_agent.apps.command import for_job, image_of, in_conda_prefix
from lidc_agent.apps.definition import App
from lidc_agent.backends import steps
from lidc_agent.backends.interface import Exit
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.protocol.placement import Moved
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.conda.environments import Environments, NotBuilt
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.events import Event, Exited, Staged, StagingProgressed
from lidc_agent.runner.inputs import Inputs
from lidc_agent.runner.installations import Installations
from lidc_agent.runner.store import AttemptStore


class Staging:
    def __init__(
        self,
        attempts: AttemptStore,
        apps: Callable[[], Sequence[App]],
        inputs: Inputs,
        installations: Installations,
        disks: Disks,
        environments: Environments,
    ) -> None:
        self._attempts = attempts
        self._apps = apps
        self._inputs = inputs
        self._installations = installations
        self._disks = disks
        self._environments = environments

    async def stage(self, attempt: Attempt) -> Event:
        """An attempt that this cluster cannot even begin is withdrawn, which costs its job no retry."""
        work, workspace = attempt.work, attempt.workspace
        app = next((app for app in self._apps() if app.offer.digest == work.digest), None)
        if app is None:
            return Exited(
                Exit("withdrawn", f"its owner changed or withdrew {work.app} before the job started")
            )
        try:
            if workspace.root.exists():  # The agent has restarted while staging.
                await asyncio.to_thread(folders.remove, workspace)
            folders.create(workspace)
        except OSError as error:
            cause = f"its work folder cannot be written ({error.strerror})"
            self._disks.failed(cause)
            return Exited(Exit("withdrawn", cause))

        def progress(text: str, moved: Moved) -> None:
            self._attempts.apply(attempt.id, StagingProgressed(text, moved))

        try:
            offered, app = app, for_job(app, work.values)
            image_of(app, work.values)  # Raises if the user has named an image that is not allowed.
            moved = await self._inputs.fetch(attempt, app, progress)
            if app.offer.runs_commands and (
                prefix := await self._environments.provide(attempt, offered, progress)
            ):
                app = in_conda_prefix(app, prefix)
            if app.offer.runs_commands and "steps" in work.values:
                await asyncio.to_thread(steps.install, workspace, work.values)
            await self._installations.before(app, workspace)
        except NotBuilt as error:
            return Exited(error.exit)
        except UsageError as error:
            return Exited(Exit("failed", str(error)))
        except (LidcError, OSError) as error:
            return Exited(Exit("lost", f"the inputs could not be staged: {error}"))
        return Staged(app, moved)
