"""Finds the words in a command or a script that may name programs and files. No I/O.

Nothing is parsed. A word that names no file costs only a `stat`, so it is better to find too many than too few.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_COMMENT = re.compile(r"^[ \t]*#(?!!).*", re.MULTILINE)
_QUOTED = re.compile(r""""([^"\n]{1,1024})"|'([^'\n]{1,1024})'""")
_WORD = re.compile(r"""[^\s;&|<>()\[\]'`=,:\\]+""")
_FUNCTION = re.compile(r"\b\w{1,64}\(")
_VARIABLE = re.compile(r"\$(?:\{(\w+)[^{}\s]{0,256}\}|(\w+))")
_ASSIGNMENT = re.compile(r"""\b([A-Za-z_]\w*)=["']?([^\s;&|"'()]+)""")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., ]+)", re.MULTILINE)
_WRITTEN = re.compile(
    r"""(?:>|\btee(?: -a)? |\btouch )[ \t]*((?:"[^"\n]*"|'[^'\n]*'|\$\([^)\n]*\)|[^\s;&|)"'>]){1,1024})"""
    r"""|\bopen\(("[^"\n]*"|'[^'\n]*'), *["'][awx]"""
)
_SHELL = re.compile(r"(?!#!)|#!.*\b(ba|da|k|z|c|tc)?sh\b")


@dataclass(frozen=True)
class Mentions:
    words: tuple[str, ...] = ()
    # The files that the script writes to, such as a log.
    written: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def in_command(arguments: Iterable[str]) -> Mentions:
    """Any argument may be a path, or a script for `sh -c`."""
    arguments = tuple(arguments)
    found = in_script("\n".join(("", *arguments)))
    whole = (argument for argument in arguments if "\n" not in argument)
    return Mentions(tuple(dict.fromkeys((*whole, *found.words))), found.written, found.variables)


def in_script(text: str) -> Mentions:
    code = _COMMENT.sub("", text)
    if _SHELL.match(text):
        words = _words(_FUNCTION.sub("(", code.removeprefix("#!")))
    else:
        # Other languages name programs and files only in strings and imports.
        strings = (double or single for double, single in _QUOTED.findall(code))
        words = [word for string in (text[2:].partition("\n")[0], *strings) for word in _words(f'"{string}"')]
    for package, names in _IMPORT.findall(code):
        for name in (package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", names))):
            if path := name.strip(".").replace(".", "/"):
                words += [f"{path}.py", f"{path}/__init__.py"]
    written = [word for shell, python in _WRITTEN.findall(code) for word in _words(shell or python)]
    return Mentions(tuple(dict.fromkeys(words)), tuple(written), dict(_ASSIGNMENT.findall(code)))


def expand(word: str, variables: Mapping[str, str]) -> str:
    """Fill in the variables. If one is unknown, keep only the part of the path that follows it."""
    for _ in range(3):
        if "$" not in word or len(word) > 4096:
            break
        word = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], "$"), word)
    return word.rpartition("$")[2].partition("/")[2] if "$" in word else word


def _words(code: str) -> list[str]:
    quoted = [double or single for double, single in _QUOTED.findall(code)]
    # As in ${TOOL:-/opt/tool}, whose default is a word too.
    plain = re.sub(r"\$\{(\w+):?[-=]([^{}\s]*)\}", r"\2 ${\1}", code).replace('"', "")
    return [*_WORD.findall(plain), *(string for string in quoted if "/" in string)]
