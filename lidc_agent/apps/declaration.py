"""Reads the `[params]` table of an app file into the parameters of an offer."""

import math
import re
from typing import Annotated

from msgspec import Meta, Struct

from lidc_agent.apps import checks, placeholders
from lidc_agent.apps.values import TYPES, check_value, compile_pattern, normalise
from lidc_agent.errors import LidcError, suggestion
from lidc_agent.protocol.codec import Scalar, Text
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import ACCESSION, FILE_TYPES, Param
from lidc_agent.protocol.request import SETTINGS
from lidc_agent.tomlfile import TomlFile

MAX_PARAMS = 64
# A request's flat name holds these beside the parameters.
REQUEST_KEYS = ("app", *SETTINGS)

_TYPES_WITH_KEY = {
    "accession": ("file", "files", "dir"),
    "min": ("int", "float"),
    "max": ("int", "float"),
    "pattern": ("string", "file", "files", "dir"),
    "choices": ("string", "int", "float"),
    "allow_dash": ("string",),
}


class _Declaration(Struct, forbid_unknown_fields=True):
    type: str = "string"
    optional: bool = False
    default: Scalar | None = None
    min: float | None = None
    max: float | None = None
    pattern: Text | None = None
    choices: Annotated[tuple[Scalar, ...], Meta(min_length=1, max_length=256)] = ()
    check: Text | None = None
    allow_dash: bool = False
    help: Text = ""
    accession: Text | Annotated[tuple[Text, ...], Meta(min_length=1, max_length=8)] = ()


def read_params(file: TomlFile) -> dict[str, Param]:
    params: dict[str, Param] = {}
    for name in file.data.get("params", {}):
        if cause := _why_not_name(name, params):
            raise file.error(cause, "params", name)
        params[name] = _read_param(file, name)
    return params


def _why_not_name(name: str, earlier: dict[str, Param]) -> str | None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        return "a parameter's name is up to 64 letters, digits and '_', and does not begin with a digit"
    if name.lower() in REQUEST_KEYS:
        return f"this name is reserved, since any request may have {name.lower()}=...; choose another"
    if name.lower() in placeholders.BUILT_IN:
        return f"this name is reserved for the built-in {{{name.lower()}}}; choose another"
    if name.lower() in map(str.lower, earlier):
        return "another parameter has this name, and case makes no difference"
    if len(earlier) == MAX_PARAMS:
        return f"an app has at most {MAX_PARAMS} parameters"
    return None


def _read_param(file: TomlFile, name: str) -> Param:
    at = ("params", name)
    if not isinstance(file.data["params"][name], dict):
        raise file.error(f'expected a table, such as {name} = {{ type = "file" }}', *at)
    declared = file.convert(_Declaration, *at)
    _check_keys(file, name, declared)
    if declared.pattern is not None:
        with file.at(*at, "pattern"):
            compile_pattern(declared.pattern)
    if declared.check is not None:
        with file.at(*at, "check"):
            checks.require(declared.check, declared.type)
    with file.at(*at, "choices"):
        choices = tuple(normalise(declared.type, as_text(choice)) for choice in declared.choices)
    with file.at(*at, "default"):
        default = None if declared.default is None else as_text(declared.default)
        if default is not None:
            default = _dataset(default) if declared.type in FILE_TYPES else normalise(declared.type, default)
    with file.at(*at, "accession"):
        accession = _accession(declared)
    param = Param(
        type=declared.type,
        optional=declared.optional,
        default=default,
        min=declared.min,
        max=declared.max,
        pattern=declared.pattern,
        choices=choices,
        check=declared.check,
        allow_dash=declared.allow_dash,
        help=declared.help,
        accession=accession,
    )
    if default is not None and declared.type in FILE_TYPES:
        default = DataName.parse(default).base
    for key, texts in (("choices", choices), ("default", () if default is None else (default,))):
        with file.at(*at, key):
            for text in texts:
                check_value(param, text)
    return param


def _dataset(text: str) -> str:
    if not DataName.is_reference(text):
        raise LidcError('name a dataset, as in "lake:ORG/PATH"; `lidc data put` makes one')
    DataName.parse(text)
    return text


def _accession(declared: _Declaration) -> tuple[str, ...]:
    templates = (declared.accession,) if isinstance(declared.accession, str) else declared.accession
    if len(templates) > 1 and declared.type != "files":
        raise LidcError('several names need type = "files"')
    if not all(ACCESSION in _dataset(template) for template in templates):
        raise LidcError(f'write where the accession goes, as in "lake:ORG/sra/{ACCESSION}.fa"')
    return templates


def _check_keys(file: TomlFile, name: str, declared: _Declaration) -> None:
    at = ("params", name)
    if declared.type not in TYPES:
        cause = f"unknown type {declared.type!r}; use {', '.join(TYPES)}.{suggestion(declared.type, TYPES)}"
        raise file.error(cause.rstrip("."), *at, "type")
    for key, types in _TYPES_WITH_KEY.items():
        if key in file.data["params"][name] and declared.type not in types:
            raise file.error(f"not for type {declared.type}, only for {', '.join(types)}", *at, key)
    for key, limit in (("min", declared.min), ("max", declared.max)):
        if limit is not None and not math.isfinite(limit):
            raise file.error("must be a finite number; leave it out for no limit", *at, key)
    if declared.min is not None and declared.max is not None and declared.min > declared.max:
        raise file.error("is less than min, so no value could pass", *at, "max")


def as_text(value: bool | int | float | str) -> str:
    """Spell a TOML value as it would be typed."""
    return str(value).lower() if isinstance(value, bool) else str(value)
