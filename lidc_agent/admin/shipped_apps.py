"""Keeps the copies of shipped apps in apps/ up to date with the installed release.

A copy is recognised by comparing it with what earlier releases shipped. The agent's folder keeps each shipped
definition that it has had, so no release needs a list of them. The first release kept none, so its definitions
are in the package, in apps/first_release/.

| The copy | What happens |
|---|---|
| Never edited | The file is replaced when the agent starts. |
| Only comments, `version` or `[site]` edited | The file stays. The agent runs the new definition with those two. |
| Otherwise edited | It runs as it is, and the admin is told if the shipped app has changed since. |
"""

import dataclasses
import logging
import tomllib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import tomlkit
from msgspec.structs import replace

from lidc_agent.apps.catalog import FIRST_RELEASE, shipped
from lidc_agent.apps.definition import App, parse_app, read_app
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.watched import toml_files
from lidc_agent.protocol.offer import MAX_REPLACED
from lidc_agent.tomlfile import TomlFile

log = logging.getLogger(__name__)

# The keys that a site may change while the file still counts as a copy of the shipped app.
_LOCAL_KEYS = ("version", "site")


class ShippedApps:
    """Recognises and updates the copies of shipped apps. All methods block."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._history = folder.state / "shipped"
        self._current = {path.stem: path for path in shipped()}

    def remember(self, name: str) -> None:
        """Keep this release's definition of the app, if it ships one, for later releases to compare with."""
        if name in self._current:
            content = self._current[name].read_bytes()
            path = self._history / name / f"{sha256(content).hexdigest()[:16]}.toml"
            if not path.exists():
                self._folder.state.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                self._folder.storage.write(path, content)

    def update(self) -> None:
        """Replace the copies that were never edited. If a file cannot be written, `read` still gives the new
        definition.
        """
        for path in toml_files(self._folder.apps):
            with suppress(LidcError, OSError):
                file = TomlFile(path)
                name = str(file.data.get("name"))
                self.remember(name)
                earlier = self._earlier(name)
                # A copy from a partner has neither comments nor [site].
                unedited = (*earlier, *(parse_app(text).definition() for text in earlier))
                if file.text in unedited and not path.is_symlink():
                    self._folder.storage.write(path, self._current[name].read_bytes(), 0o644)
                    log.info("%s now has this release's %s", path, name)
        for warning in self.warnings():
            log.warning("%s", warning)

    def read(self, path: Path) -> App:
        """The app that the file stands for in this release."""
        app = read_app(path)
        if not (earlier := self._earlier(app.offer.name)):
            return app
        file = TomlFile(path)
        if text := self.updated_text(file):
            app = parse_app(text)
        elif _shared_part(file.data) != _shared_part(tomllib.loads(self._text(app.offer.name))):
            return app
        digests = dict.fromkeys(parse_app(_with_local_keys(text, file)).offer.digest for text in earlier)
        digests.pop(app.offer.digest, None)
        return dataclasses.replace(app, offer=replace(app.offer, replaces=tuple(digests)[:MAX_REPLACED]))

    def updated_text(self, file: TomlFile) -> str | None:
        """For an earlier release's definition: this release's, with the file's `version` and [site]."""
        name = str(file.data.get("name"))
        shared = _shared_part(file.data)
        is_earlier = any(shared == _shared_part(tomllib.loads(text)) for text in self._earlier(name))
        if is_earlier and shared != _shared_part(tomllib.loads(self._text(name))):
            return _with_local_keys(self._text(name), file)
        return None

    def warnings(self) -> list[str]:
        """For the admin: the files that are based on an earlier release's definition."""
        found = []
        for path in toml_files(self._folder.apps):
            with suppress(LidcError):
                file = TomlFile(path)
                name = str(file.data.get("name"))
                if self.updated_text(file):
                    found.append(
                        f"{path} has an earlier release's {name}, so this release's runs in its place, with the "
                        f"file's `version` and [site]; `lidc apps add {name}` brings the file up to date"
                    )
                elif self._resembles_earlier(name, file.data):
                    found.append(
                        f"{path} is an edited copy of an earlier release's {name}, and lacks the corrections "
                        f"made since; move it away, run `lidc apps add {name}`, and make your edits again"
                    )
        return found

    def _resembles_earlier(self, name: str, data: dict[str, Any]) -> bool:
        """Whether it has more in common with an earlier definition than with this release's."""

        def in_common(text: str) -> int:
            theirs = _shared_part(tomllib.loads(text))
            return sum(data.get(key) == value for key, value in theirs.items())

        earlier = self._earlier(name)
        return bool(earlier) and max(map(in_common, earlier)) > in_common(self._text(name))

    def _text(self, name: str) -> str:
        return self._current[name].read_text(encoding="utf-8")

    def _earlier(self, name: str) -> list[str]:
        """The definitions that other releases shipped under this name, the latest first."""
        if name not in self._current:
            return []
        kept = sorted((self._history / name).glob("*.toml"), key=lambda path: -path.stat().st_mtime_ns)
        texts = []
        for path in (*kept, FIRST_RELEASE / f"{name}.toml"):
            # After a downgrade, one may have keys that this release does not know.
            with suppress(LidcError):
                read_app(path)
                texts.append(TomlFile(path).text)
        return [text for text in dict.fromkeys(texts) if text != self._text(name)]


def _shared_part(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in _LOCAL_KEYS}


def _with_local_keys(text: str, file: TomlFile) -> str:
    document = tomlkit.parse(text)
    for key in _LOCAL_KEYS:
        if key in file.data:
            document[key] = file.data[key]
    return tomlkit.dumps(document)
