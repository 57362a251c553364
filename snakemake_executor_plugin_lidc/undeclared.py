"""Finds the files that a step would read in a local run, though its rule does not list them as inputs.

Few workflows declare everything: a command names `scripts/count.py`, a parameter is the prefix of an index, and bwa
looks for `genome.fa.bwt` beside `genome.fa`.
"""

import ast
import glob
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_lidc.model import ancestors, is_system_path, normal

_INDEX_ENDINGS = (
    *("fai", "gzi", "dict", "bai", "crai", "csi", "tbi", "idx"),
    *("amb", "ann", "bwt", "pac", "sa", "alt", "0123", "bwt.2bit.64"),
    *(f"{part}.{kind}" for part in (*"1234", "rev.1", "rev.2") for kind in ("bt2", "bt2l", "ebwt")),
    *(f"{part}.ht2" for part in "12345678"),
    *(kind + part for kind in "np" for part in ("hr", "in", "sq", "db", "ot", "tf", "to", "js", "og", "os")),
)
_SCRIPT_ENDINGS = (".py", ".sh", ".R", ".r", ".pl", ".jl", ".awk")
_READ_NOTHING = ("echo", "printf", "mkdir")
_TAKE_A_FOLDER = ("join", "Path", "listdir", "scandir", "walk", "chdir", "copytree")
_APPEND = re.compile(r"""(?:>>|\btee +-a )\s*(?P<path>[\w./+=@%,:-]+|'[^'\n]+'|"[^"$`\\\n]+")(?![^\s;|&)])""")
_OF_THE_MACHINE = re.compile(
    r"\w*PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|TERM|LANG|(OLD)?PWD|TE?MP(DIR)?|(CONDA|CUDA|LC|SLURM|XDG)_\w+"
)
# A larger folder is sent only if the rule asks for it, since a word may match its name by chance.
MAX_FOLDER_BYTES = 2**28


def words_of_command(command: str) -> set[str]:
    words = _pieces_like_paths(command)
    with suppress(ValueError):  # A quote is left open, as in a here-document.
        lexer = shlex.shlex(
            command.replace("\\\n", "").replace("\n", "\n;"), posix=True, punctuation_chars=True
        )
        lexer.whitespace_split = True
        is_read = True
        for word in lexer:
            is_read = word not in _READ_NOTHING and (is_read or not word.strip(";|&<>()"))
            words.update((word, word.partition("=")[2]) if is_read else ())
    # As in -Iinclude, $PWD/x and @list.
    return words | {re.sub(r"^(-\w|\$PWD/|\$\{PWD\}/|@)", "", word) for word in words}


def split_appends(command: str) -> tuple[str, set[str]]:
    """The command without the files to which it only appends, and those files."""
    targets = Counter(match["path"].strip("'\"") for match in _APPEND.finditer(command))
    only = {
        path
        for path, count in targets.items()
        if _mentions(command, os.path.basename(path)) == count and not os.path.isabs(normal(path))
    }
    rest = _APPEND.sub(lambda match: " " if match["path"].strip("'\"") in only else match[0], command)
    return rest, set(map(normal, only))


def _mentions(command: str, name: str) -> int:
    return len(re.findall(rf"(?<![\w.]){re.escape(name)}(?![\w.])", command))


def folders_entered(command: str) -> set[str]:
    return {one for one in re.findall(r"""\b(?:cd|pushd) +["']?([\w./-]+)""", command) if os.path.isdir(one)}


def variables_read(command: str) -> set[str]:
    """Those of the user's environment that the command reads and does not set, and that a cluster does not have."""
    return {
        name
        for name in re.findall(r"(?<!\\)\$\{?([A-Za-z]\w*)", command)
        if os.environ.get(name)
        and not _OF_THE_MACHINE.fullmatch(name)
        and not re.search(rf"(?<![\w{{$]){name}=|\b(for|read( -\w+)*) {name}\b", command)
    }


def folders_on_the_way(words: Iterable[str]) -> set[str]:
    """The folders in the working folder that must exist for these paths to be opened."""
    paths = (word for word in words if len(word) <= 1024 and word.isprintable())
    folders = {normal(one) for path in paths for one in ancestors(path) if os.path.isdir(one)}
    return {one for one in folders if one != "." and not os.path.isabs(one)}


def words_of_source(source: str) -> set[str]:
    """Of Python, only what is in its strings. One that it uses as a folder gets a slash."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        code = re.sub(r"(?m)^\s*#.*", "", source)
        return _pieces_like_paths(code) | set(re.findall(r"\w+", code))
    calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
    folders = (call.args[0] for call in calls if ast.unparse(call.func).rpartition(".")[2] in _TAKE_A_FOLDER)
    return words_of_strings(_texts(nodes)) | {f"{text}/" for text in _texts(folders)}


def words_of_strings(texts: Iterable[str]) -> set[str]:
    """Each may be a path, or a command for shell()."""
    return {word for text in texts for word in (text, *_pieces_like_paths(text))}


def without_bare_folders(words: Iterable[str], folder: str | None = None) -> set[str]:
    """In a program, "data" is more often a key or a label than the folder of that name."""
    places = ("", folder or "")
    return {
        one for one in words if "/" in one or not any(os.path.isdir(os.path.join(at, one)) for at in places)
    }


def _pieces_like_paths(text: str) -> set[str]:
    return {piece for piece in re.split(r"""[\s'"`;|&<>()=,:]+""", text) if "/" in piece or "." in piece}


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def strings_in(value: object, keys: Collection[str] | None = None) -> Iterator[str]:
    """With `keys`, only the parts of a dict, at any depth, that are under one of them."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if keys is None or key in keys:
                yield from strings_in(inner, keys)
    elif isinstance(value, list | tuple | set):
        for inner in value:
            yield from strings_in(inner, keys)
    elif isinstance(value, str | Path):
        yield str(value)


class Search:
    """One step's search. `is_pending` tells whether some step has yet to write a path."""

    def __init__(
        self,
        inputs: Collection[str],
        products: Collection[str],
        excluded: Collection[str],
        is_pending: Callable[[str], bool],
    ) -> None:
        self._inputs, self._excluded, self._is_pending = inputs, excluded, is_pending
        self._declared = {*inputs, *products}
        self._input_holders = {folder for path in inputs for folder in ancestors(path)}
        # These are never sent whole. A command that names an output's folder most often only writes there.
        self._holders = {folder for path in products for folder in ancestors(path)}
        self._holders |= {".", "/", "/tmp", "/var/tmp", os.path.expanduser("~"), *ancestors(os.getcwd())}
        self.found: set[str] = set()

    def add_indexes(self) -> None:
        for path in self._inputs:
            self._add_indexes(path)

    def add_patterns(self, patterns: Iterable[str]) -> None:
        """What the rule asks for by name, whatever its size."""
        for pattern in patterns:
            if not (matches := glob.glob(os.path.expanduser(pattern), recursive=True)):
                raise WorkflowError(f"its lidc_include {pattern!r} matches no file")
            self.found.update(map(normal, matches))

    def add_words(self, words: Iterable[str], folder: str | None = None) -> None:
        """`folder` is a script's own, from which it may name files too."""
        for word in words:
            if not word.strip("./*") or len(word) > 1024 or not word.isprintable():
                continue
            for text in (word, os.path.join(folder, word)) if folder else (word,):
                is_pattern = (
                    glob.has_magic(text) and re.search(r"\*\.|\.\*|/", word) and not is_system_path(text)
                )
                for match in glob.glob(text) if is_pattern else [text]:
                    self._add(normal(match))
            if "/" in word and word not in self._declared:
                self._add_indexes(normal(word))

    def add_input_folders(self, words: Iterable[str]) -> None:
        """A command that is given the folder of an input, as in `--genomeDir index`, reads more of it."""
        for path in {normal(word) for word in words if word and word.isprintable()} & self._input_holders:
            if path not in self._holders and self._is_wanted(path):
                self._add_folder(path)

    def scripts(self) -> list[str]:
        paths = (*self.found, *self._inputs)
        return [path for path in paths if path.endswith(_SCRIPT_ENDINGS) and os.path.isfile(path)]

    def _add_indexes(self, path: str) -> None:
        stem = os.path.splitext(path)[0]
        for index in (*(f"{path}.{ending}" for ending in _INDEX_ENDINGS), f"{stem}.dict", f"{stem}.bai"):
            self._add(index)

    def _add(self, path: str) -> None:
        if not os.path.exists(path) or not self._is_wanted(path):
            return
        if os.path.isfile(path):
            self.found.add(path)
            self._add_indexes(path)
        elif os.path.isdir(path) and path not in self._holders and path not in self._input_holders:
            self._add_folder(path)

    def _is_wanted(self, path: str) -> bool:
        if path in self.found or is_system_path(path) or path.startswith(".snakemake/lidc"):
            return False
        names = (path, *ancestors(path))
        if any(name in self._declared or self._is_pending(name) for name in names):
            return False
        return not any(fnmatch(name, pattern) for name in names for pattern in self._excluded)

    def _add_folder(self, folder: str) -> None:
        size_bytes, wanted, is_whole = 0, [], True
        for parent, _, names in os.walk(folder, followlinks=True):
            for path in (os.path.join(parent, name) for name in names):
                if not (os.path.isfile(path) and self._is_wanted(path)):
                    is_whole = False
                    continue
                wanted.append(path)
                size_bytes += max(os.path.getsize(path), 4096)
                if size_bytes > MAX_FOLDER_BYTES:
                    raise WorkflowError(
                        f"it names the large folder {folder}, which is not among its inputs. If it reads that, add "
                        f"`resources: lidc_include={folder!r}`; if not, `lidc_exclude={folder!r}`"
                    )
        self.found.update([folder] if is_whole else wanted)
