"""Checks a request's parameters against an offer, which may come from a peer that is not trusted."""

from collections.abc import Mapping
from pathlib import Path

from lidc_agent.apps import checks, user_command
from lidc_agent.apps.values import check_value, quote
from lidc_agent.errors import UsageError, suggestion
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import FILE_TYPES, Offer, Param


def find_param(offer: Offer, name: str) -> str | None:
    """Return the app's own spelling of a parameter's name."""
    if name in offer.params:
        return name
    return next((own for own in offer.params if own.lower() == name.lower()), None)


def check_request(offer: Offer, values: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Return the values normalised and with defaults; an unset optional parameter is left out.

    Values are text as typed. For a file or a folder, the value is its base name.
    """
    given: dict[str, tuple[str, ...]] = {}
    for typed, texts in values.items():
        name = _own_name(offer, typed)
        given[name] = (*given.get(name, ()), *texts)

    checked = {}
    for name, param in offer.params.items():
        texts = given.get(name, ())
        if not texts and param.default is not None:
            texts = (DataName.parse(param.default).base if param.type in FILE_TYPES else param.default,)
        if texts:
            try:
                checked[name] = _check_values(param, texts)
            except UsageError as error:
                raise UsageError(f"parameter {name!r} of {offer}: {error}") from None
        elif not param.optional:
            raise UsageError(f"{offer} needs the parameter {name!r}; add {name}={_example(param)}")
    for group in offer.one_of:
        _check_one_given(offer, group, checked)
    if offer.runs_commands:
        user_command.check(checked)
    return checked


def check_file(offer: Offer, param: str, shown_name: str, path: Path) -> None:
    """Run the parameter's named check, if it has one, on a file's content. Blocks."""
    name = _own_name(offer, param)
    wanted = offer.params[name]
    if not wanted.check or wanted.type not in ("file", "files"):
        return
    shown = f"parameter {name!r} of {offer}: {quote(shown_name)}"
    # Opening a pipe could wait for ever, and reading it would use up the data.
    if path.exists() and not path.is_file():
        raise UsageError(f"{shown} is not a regular file")
    checks.run(wanted.check, wanted.type, path, shown)


def _own_name(offer: Offer, typed: str) -> str:
    name = find_param(offer, typed)
    if name is None:
        known = ", ".join(offer.params) or "none"
        hint = suggestion(typed, offer.params)
        raise UsageError(f"{offer} has no parameter {quote(typed)}; it takes {known}.{hint}".rstrip("."))
    return name


def _check_values(param: Param, texts: tuple[str, ...]) -> tuple[str, ...]:
    values = tuple(check_value(param, text) for text in texts)
    if param.type in ("strings", "paths"):
        return values
    if len(values) > 1 and param.type != "files":
        raise UsageError(f"given {len(values)} times, but it takes one value")
    return values


def _check_one_given(offer: Offer, group: tuple[str, ...], checked: Mapping[str, object]) -> None:
    given = [name for name in group if name in checked]
    if len(given) > 1:
        raise UsageError(f"{offer} takes only one of {' and '.join(map(repr, given))}; leave the rest out")
    if not given:
        examples = " or ".join(f"{name}={_example(offer.params.get(name, Param()))}" for name in group)
        raise UsageError(f"{offer} needs the parameter {' or '.join(map(repr, group))}; add {examples}")


def _example(param: Param) -> str:
    examples = {"file": "FILE", "files": "FILE", "dir": "FOLDER", "int": "NUMBER", "float": "NUMBER"}
    return "true or false" if param.type == "bool" else examples.get(param.type, "VALUE")
