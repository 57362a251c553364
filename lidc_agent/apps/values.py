"""One value of a parameter: its type, its limits, and its one normal spelling.

A normal value passes again unchanged, since the client, the home and the runner each check it.
"""

import math
import re
from collections.abc import Callable

from lidc_agent.apps import checks
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import FILE_TYPES, Param

# Those that an app file may declare.
TYPES = ("string", "int", "float", "bool", "file", "files", "dir")
MAX_CHARACTERS = 4096
MAX_NAME_BYTES = 255

_BOOLS = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(
    ("false", "no", "off", "0"), "false"
)


def check_value(param: Param, text: str) -> str:
    """Return the value's normal spelling, or raise UsageError with the cause."""
    value = normalise(param.type, text)
    if param.type == "string" and value.startswith("-") and not param.allow_dash:
        raise UsageError(f"{quote(text)} begins with '-', so the program could take it for an option")
    if param.type in ("int", "float"):
        number = int(value) if param.type == "int" else float(value)
        if param.min is not None and number < param.min:
            raise UsageError(f"{quote(text)} is too small; it must be at least {_spell(param.min)}")
        if param.max is not None and number > param.max:
            raise UsageError(f"{quote(text)} is too large; it must be at most {_spell(param.max)}")
    if param.choices and value not in param.choices:
        raise UsageError(f"{quote(text)} is not one of {', '.join(map(quote, param.choices[:32]))}")
    if param.pattern is not None and not compile_pattern(param.pattern)(value):
        raise UsageError(f"{quote(text)} does not match the pattern {quote(param.pattern)}")
    if param.check and param.type == "string":
        checks.run(param.check, param.type, value, quote(text))
    return value


def normalise(param_type: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{quote(text)} is longer than {MAX_CHARACTERS} characters")
    if "\0" in text:
        raise UsageError(f"{quote(text)} contains a NUL character")
    if re.search(r"[\ud800-\udfff]", text):
        raise UsageError(f"{quote(text)} is not valid UTF-8")
    match param_type:
        case "string" | "strings":
            return text
        case "int":
            return _int(text.strip())
        case "float":
            return _float(text.strip())
        case "bool":
            return _bool(text.strip())
        case _ if param_type in FILE_TYPES:
            return _base_name(text)
    raise UsageError(f"its type {quote(param_type)} is unknown to this release; upgrade lidc-agent")


def compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a test of the whole value. RE2 takes linear time, whoever wrote the pattern."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 2**20
    try:
        matches: Callable[[str], object] = re2.compile(pattern, options).fullmatch
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        raise UsageError(f"the app's pattern {quote(pattern)} is not valid RE2: {cause}") from None
    return matches


def quote(text: str) -> str:
    """Show someone else's text briefly, and with no control characters."""
    short = text[:100] + ("..." if len(text) > 100 else "")
    return f"'{short}'" if short.isprintable() else repr(short)


def _int(text: str) -> str:
    if not re.fullmatch(r"[+-]?[0-9]+", text):
        raise UsageError(f"{quote(text)} is not a whole number; write digits only, such as 1000")
    return str(int(text))


def _float(text: str) -> str:
    found = re.fullmatch(r"[+-]?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?", text)
    if not found:
        raise UsageError(f"{quote(text)} is not a number; write it like 10, 0.5 or 1e-5")
    number = float(text)
    if math.isinf(number) or (number == 0 and found[1].strip("0.")):
        raise UsageError(f"{quote(text)} is beyond the range of a floating-point number")
    return _spell(number)


def _bool(text: str) -> str:
    if text.lower() not in _BOOLS:
        raise UsageError(f"{quote(text)} is not true or false")
    return _BOOLS[text.lower()]


def _base_name(text: str) -> str:
    if text in ("", ".", "..") or "/" in text:
        raise UsageError(f"{quote(text)} is not a plain file name")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise UsageError(f"the name {quote(text)} contains a control character; rename the file")
    if len(text.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"the name {quote(text)} is longer than {MAX_NAME_BYTES} bytes; rename the file")
    return text


def _spell(number: float) -> str:
    return repr(number).removesuffix(".0")
