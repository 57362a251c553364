"""Builds the parameters of a job of `command` from what its user has typed. These calls block."""

import glob
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from lidc_agent.apps.values import MAX_CHARACTERS, quote
from lidc_agent.client.commands import inputs, mentions, placeholders
from lidc_agent.client.commands.inputs import Input
from lidc_agent.client.results.result_folder import Record, read_records
from lidc_agent.errors import LidcError, Mistakes, UsageError
from lidc_agent.protocol.data import path_problem
from lidc_agent.protocol.request import BASH

Params = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Command:
    """A command with its files. In a batch, any of its texts may have placeholders."""

    argv: Sequence[str] = ()
    shell: str | None = None
    # Each is a path in the job, or None for the source's own, and a source.
    inputs: Sequence[tuple[str | None, str]] = ()
    outputs: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    # Patterns of words that look like local files, and are not to be sent.
    excluded: Sequence[str] = ()
    # Packages and files that describe a conda environment, or its name in the lake. They have no placeholders.
    conda: Sequence[str | os.PathLike[str]] = ()
    conda_platform: str | None = None

    def __post_init__(self) -> None:
        if bool(self.argv) == (self.shell is not None):
            raise UsageError("give either a command after `--`, or --shell with a script")
        if self.image == "":
            raise UsageError("the image's name is empty")
        if self.conda_platform and not self.conda:
            raise UsageError("--conda-platform goes with --conda")

    @property
    def texts(self) -> list[str]:
        named = (text for pair in self.inputs for text in pair if text)
        return [*self.argv, self.shell or "", *named, *self.outputs, *self.env.values(), self.image or ""]

    def shown(self, values: Mapping[str, str]) -> str:
        """For people to read."""
        if self.shell is not None:
            return " ".join(placeholders.fill(self.shell, values).split())
        return shlex.join(placeholders.fill(word, values) for word in self.argv)

    def params(self, values: Mapping[str, str], warn: Callable[[str], None]) -> Params:
        found, values = self._inputs(dict(values))
        env = {name: placeholders.fill(text, values) for name, text in self.env.items()}
        # A variable such as PYTHONPATH often names a folder that the job does not need.
        named = [mentions.Word(text) for text in env.values() if os.path.isfile(text)]
        if self.shell is None:
            argv = [placeholders.fill(word, values) for word in self.argv]
            words = mentions.words_of_argv(argv)
        else:
            script, variables = placeholders.fill_script(self.shell, values)
            argv, env = [*BASH, script], env | variables
            words = list(mentions.words_of_script(self.shell, values))
        if any(len(word) > MAX_CHARACTERS for word in argv):
            raise UsageError(f"an argument has over {MAX_CHARACTERS:,} characters; put it in a file")
        outputs = [_output(placeholders.fill(text, values)) for text in self.outputs]
        found = inputs.without_repeats([*found, *_programs(words, found)])
        self._check_sent([*words, *named], found, outputs, warn)
        self._check_kept(words, found)
        is_outside = any(one.path.startswith("/") for one in found) or self._names_own_folder(words)
        params = {
            "arg": argv,
            "input": [one.source for one in found],
            "at": [one.path for one in found],
            "output": outputs,
            "folder": self._own_folders(words, found, outputs),
            "env": [f"{name}={text}" for name, text in env.items()],
            "workdir": [_workdir()] if is_outside else [],
            "image": [placeholders.fill(self.image, values)] if self.image else [],
        }
        return {name: tuple(given) for name, given in params.items() if given}

    def _inputs(self, values: dict[str, str]) -> tuple[list[Input], dict[str, str]]:
        """Also returns the values. One that is an input by itself now stands for its path in the job."""
        found, placed = [], {}
        for path, source in self.inputs:
            filled = placeholders.fill(source, values)
            some = inputs.find(path and placeholders.fill(path, values), filled)
            name = source[1:-1].lower()
            if name in values and filled == values[name] and (path or inputs.is_in_lake(filled)):
                placed[name] = some[0].path
            found += some
        return found, values | placed

    def _names_own_folder(self, words: Sequence[mentions.Word]) -> bool:
        """As `$PWD/out` does."""
        return any(f"{os.getcwd()}/" in f"{word.text}/" for word in words) and os.getcwd() != "/"

    def _check_sent(
        self,
        words: Sequence[mentions.Word],
        found: Sequence[Input],
        outputs: list[str],
        warn: Callable[[str], None],
    ) -> None:
        problems = []
        first: dict[str, mentions.Word] = {}
        for text, word in mentions.local_paths(words):
            first.setdefault(text, word)  # A script may read a file that it has written.
        for text, word in first.items():
            path = Path(os.path.abspath(text))
            if word.is_written or _is_among(path, found) or self._is_declared(path, ()):
                continue
            typed = shlex.quote(text)
            if word.is_read:
                problems.append(
                    f"the command reads or appends to {typed}, which is here and is not an input. "
                    f"Add --input {typed}, or --exclude {typed} if the job should start without it"
                )
            elif self._is_declared(path, outputs):
                continue
            elif self._is_fetched(Path(os.path.relpath(path))):
                warn(
                    f"warning: {typed} is an earlier job's output, and is not sent; to read it, add --input {typed}"
                )
            else:
                problems.append(
                    f"the command names {typed}, which is here and is not an input. If it reads that, add "
                    f"--input {typed}; if it writes it, --output {typed}; if neither, --exclude {typed}"
                )
        if problems:
            raise Mistakes(problems[:10])

    def _check_kept(self, words: Sequence[mentions.Word], found: Sequence[Input]) -> None:
        """Refuse a command that seems to write outside the current folder. It might complete, and the file be lost."""
        # An image has folders of its own, at paths that may exist here too.
        beside = {os.path.dirname(one.path) for one in found if one.path.startswith("/")}
        moved = [one for one in found if os.path.realpath(one.path) != one.source]
        for text, word in mentions.possible_paths(words):
            path = Path(os.path.abspath(text))
            is_outside = text.startswith(("/", "../")) and not path.is_relative_to(os.getcwd())
            if not is_outside or self._is_declared(path, ()) or (glob.has_magic(text) and glob.glob(text)):
                continue
            # A word that some files begin with may be a prefix, as that of an index is.
            is_there = (
                os.path.lexists(path)
                or _is_among(path, moved)
                or any(glob.iglob(f"{glob.escape(str(path))}*"))
            )
            nearest = next((str(folder) for folder in path.parents if os.path.isdir(folder)), "/")
            is_hers = not text.startswith("/") or (
                any(map(path.is_relative_to, beside - set(mentions.SCRATCH_FOLDERS)))
                if self.image
                else nearest not in ("/", *mentions.SCRATCH_FOLDERS)
            )
            if is_hers and (word.is_written or not is_there):
                typed = shlex.quote(text)
                raise UsageError(
                    f"the command seems to write {typed}, and only files in the current folder come back. Have it "
                    f"write here, and add --out DIR; or, if you do not need that file, add --exclude {typed}"
                )

    def _own_folders(
        self, words: Sequence[mentions.Word], found: Sequence[Input], outputs: Sequence[str]
    ) -> list[str]:
        """The folders here that the command may write into, as `res` for `-o res/a.txt`."""
        places = [Path(os.path.relpath(one.path)) for one in found]
        folders = set()
        for text in (*outputs, *(text for text, _ in mentions.possible_paths(words))):
            path = Path(os.path.relpath(text))
            if ".." in path.parts or any(map(path.is_relative_to, places)):
                continue
            existing = (one for one in (path, *path.parents)[:-1] if os.path.isdir(one))
            folder = next((one for one in existing if not self._is_made_by_job(one)), None)
            if (
                folder
                and not path_problem(str(folder))
                and (folder != path or self._is_declared(path.absolute(), outputs))
            ):
                folders.add(str(folder))
        return sorted(folders - set(map(os.path.normpath, self.excluded)))

    def _is_made_by_job(self, folder: Path) -> bool:
        """The same command must find what it found the first time, since it may well make that folder itself."""
        given = (
            one for record in self._records for one in record.request.get("params", {}).get("folder", ())
        )
        return self._is_fetched(folder) and not any(Path(one).is_relative_to(folder) for one in given)

    def _is_fetched(self, path: Path) -> bool:
        """Whether lidc has written it here, or it is in the folder of a sample's results."""
        return str(path) in self._fetched or (
            bool(path.parts)
            and any(record.sample == path.parts[0] for record in read_records(Path(path.parts[0])))
        )

    def _is_declared(self, path: Path, outputs: Sequence[str]) -> bool:
        """Whether it is an output, is in one or holds one, or is excluded."""
        inner = Path(os.path.relpath(path))
        if any(Path(output).is_relative_to(inner) for output in outputs):
            return True
        names = [str(path), *(str(one) for one in (inner, *inner.parents[:-1]))]
        patterns = [*outputs, *(os.path.normpath(os.path.expanduser(text)) for text in self.excluded)]
        return any(name == pattern or fnmatch(name, pattern) for name in names for pattern in patterns)

    @cached_property
    def _records(self) -> list[Record]:
        return read_records(Path())

    @cached_property
    def _fetched(self) -> set[str]:
        """The files and folders that lidc has written here."""
        paths = (Path(path) for record in self._records for path in record.own_outputs)
        return {str(one) for path in paths for one in (path, *path.parents)}


def _programs(words: Sequence[mentions.Word], found: Sequence[Input]) -> list[Input]:
    programs = mentions.own_programs(words)
    for program in programs:
        if words[0].text == program and not os.access(program, os.X_OK):
            raise LidcError(f"{program} is not executable; run `chmod +x {shlex.quote(program)}`")
    placed = {os.path.abspath(one.path) for one in found}
    return [
        one
        for program in programs
        if os.path.abspath(program) not in placed
        for one in inputs.find(None, program)
    ]


def _is_among(path: Path, found: Sequence[Input]) -> bool:
    """Whether it is an input, is in one, or holds one."""
    places = (Path(os.path.abspath(one.path)) for one in found)
    return any(path.is_relative_to(place) or place.is_relative_to(path) for place in places)


def _output(text: str) -> str:
    path = os.path.relpath(os.path.expanduser(text)) if text else ""
    if not path or path.partition("/")[0] == "..":
        raise UsageError(
            f"the output {quote(text)} is not in the current folder; --out says where outputs are put"
        )
    return path


def _workdir() -> str:
    if inputs.is_system_path(os.getcwd()) or os.getcwd() == "/":
        raise UsageError(
            f"a job cannot have its folder at {os.getcwd()}; give each input a relative path, as in NAME=SOURCE"
        )
    return os.getcwd()
