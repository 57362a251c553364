"""The apps that this agent advertises: those in apps/ that its backend can run."""

import logging
from collections.abc import Callable
from pathlib import Path

from lidc_agent.apps.definition import App, read_app
from lidc_agent.backends.interface import Backend
from lidc_agent.folder.watched import Watched
from lidc_agent.protocol.gossip import MAX_APPS

log = logging.getLogger(__name__)


class Catalog:
    """Reads apps/, and asks the backend which of the apps it can run."""

    def __init__(self, folder: Path, backend: Backend, read: Callable[[Path], App] = read_app) -> None:
        self._watched = Watched(folder, read)
        self._offered_from = self._watched.files
        self._backend = backend
        self._checked: dict[Path, tuple[App, str | None]] = {}
        self._unusable: dict[Path, str] = {}
        self.apps: tuple[App, ...] = ()

    @property
    def problems(self) -> list[str]:
        return [*self._watched.problems.values(), *self._unusable.values()]

    def is_edited(self) -> bool:
        """Whether `apps` is out of date. It still is while a refresh is under way."""
        return self._watched.is_edited() or self._watched.files is not self._offered_from

    def refresh(self, check_all: bool = False) -> None:
        """Read the folder again. With `check_all`, also notice programs that were installed or removed. Blocks."""
        self._watched.refresh()
        if self._watched.files is self._offered_from and not check_all:
            return
        apps: dict[str, tuple[Path, App]] = {}
        unusable, checked = {}, {}
        for path, app in self._watched.files.items():
            if app is None:
                continue
            known = self._checked.get(path)
            checked[path] = (
                known if known and known[0] is app and not check_all else (app, self._backend.why_not(app))
            )
            cause = checked[path][1]
            label = str(app.offer).lower()
            if not cause and label in apps:
                cause = f"{apps[label][0].name} defines {app.offer} too; give one of them another version"
            if not cause and len(apps) == MAX_APPS:
                cause = f"a cluster may offer {MAX_APPS} apps"
            if cause:
                unusable[path] = f"{path}: {app.offer} is not offered: {cause}"
                if unusable[path] != self._unusable.get(path):
                    log.warning("%s", unusable[path])
            else:
                apps[label] = path, app
        self._checked, self._unusable = checked, unusable
        self.apps = tuple(app for _, app in apps.values())
        self._offered_from = self._watched.files
