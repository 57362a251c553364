"""Finds the local files that a command names. These calls block."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lidc_agent.client.commands import placeholders
from lidc_agent.client.commands.inputs import is_system_path

_BEFORE_A_PROGRAM = ("then", "do", "else", "if", "while", "until", "!", "{", "time", "exec")
_SHELLS = ("sh", "bash", "dash", "zsh")
SCRATCH_FOLDERS = ("/tmp", "/var/tmp")


@dataclass(frozen=True)
class Word:
    text: str
    is_program: bool = False
    # The shell sends the output there.
    is_written: bool = False
    # The shell reads it or appends to it, so the job needs what it holds now.
    is_read: bool = False


def words_of_argv(argv: Sequence[str]) -> list[Word]:
    """With those of the script, if all that it says is `sh -c SCRIPT`."""
    words = [Word(text, is_program=index == 0) for index, text in enumerate(argv)]
    if len(argv) == 3 and os.path.basename(argv[0]) in _SHELLS and re.fullmatch(r"-[a-z]*c", argv[1]):
        words += words_of_script(argv[2], {})
    return words


def words_of_script(script: str, values: dict[str, str]) -> Iterator[Word]:
    """As far as they can be told without running it."""
    lexer = shlex.shlex(script.replace("\\\n", "").replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    before = ";"
    with suppress(ValueError):  # A quote is left open, as in a here-document.
        for token in lexer:
            is_program = before in _BEFORE_A_PROGRAM or bool(re.fullmatch(r"[;|&()<]*[;|&(]", before))
            if is_program and re.match(r"\w+=", token):
                yield Word(placeholders.fill(token, values))
                continue
            # A lone `*` is more likely to be in quotes, as in an awk program.
            matches = sorted(glob.glob(token)) if re.search(r"\*\.|/.*\*", token) else []
            for text in matches or [placeholders.fill(token, values)]:
                is_written, is_read = before in (">", "&>", ">|"), before in ("<", "<>", ">>", "&>>")
                yield Word(os.path.expanduser(text), is_program, is_written, is_read)
            before = token


def own_programs(words: Sequence[Word]) -> list[str]:
    """The programs that are given by a path, as in `./analyse.py`, and are not the system's."""
    paths = (word.text for word in words if word.is_program and "/" in word.text)
    return [path for path in paths if os.path.isfile(path) and not is_system_path(path)]


def local_paths(words: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """The files and folders that the words name, and that exist here."""
    return ((text, word) for text, word in possible_paths(words) if os.path.exists(text))


def possible_paths(words: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Each word, and the parts of `--option=FILE`, `-oFILE.txt`, `@FILE` and `A.fq,B.fq`."""
    for word in words:
        value = word.text.partition("=")[2]
        listed = () if re.search(r"\s", word.text) else (value or word.text).split(",")
        parts = (*listed, re.sub(r"^(@|-\w)", "", word.text))
        for text in dict.fromkeys((word.text, value, *(part for part in parts if re.search("[./]", part)))):
            is_on_path = word.is_program and "/" not in text
            is_scratch = text.rstrip("/") in SCRATCH_FOLDERS
            if text.strip("./") and not (is_on_path or is_scratch or is_system_path(text)):
                yield text, word
