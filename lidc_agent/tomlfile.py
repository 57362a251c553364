"""Files that admins edit: read into typed models, with every error placed by file and line."""

import re
import tomllib
import typing
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lidc_agent.errors import LidcError, suggestion

MAX_BYTES = 256 * 1024
Model = TypeVar("Model")
Key = str | int


class TomlFile:
    """A parsed TOML file that can name the line of any key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.stat().st_size > MAX_BYTES:
                raise LidcError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB")
            self.text = path.read_text(encoding="utf-8-sig")
            self.data = tomllib.loads(self.text)
        except OSError as error:
            raise LidcError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise LidcError(f"{path}: not UTF-8 text; save it again as UTF-8") from None
        except RecursionError:
            raise LidcError(f"{path}: nested too deeply") from None
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_error(str(error)) from None
        except ValueError:
            raise LidcError(f"{path}: not valid TOML (a number is too long)") from None

    def convert(self, model: type[Model], *keys: Key) -> Model:
        """Check the file, or the value under `keys`, against a model.

        msgspec does not say which entry of a `dict[str, Model]` is wrong, so convert those one by one.
        """
        try:
            return msgspec.convert(_lookup(self.data, keys), model)
        except msgspec.ValidationError as error:
            cause, _, where = str(error).partition(" - at `$")
            inner = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", where)]
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
                raise self.error(_unknown(unknown[1], model, keys), *keys, *inner, unknown[1]) from None
            cause = re.sub(r"Object missing required field `(.*)`", r"the key '\1' is missing", cause)
            cause = cause.replace(" | null", "").replace("`object`", "a table").replace("`", "")
            cause = _mended(cause[0].lower() + cause[1:], model, inner)
            raise self.error(cause, *keys, *inner) from None

    def error(self, cause: str, *keys: Key) -> LidcError:
        if not keys:
            return LidcError(f"{self.path}: {cause}")
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return LidcError(f"{self.path}:{self._line_of(keys)}: {dotted[1:]}: {cause}")

    @contextmanager
    def at(self, *keys: Key) -> Iterator[None]:
        """Place any expected error that the block raises at this key."""
        try:
            yield
        except LidcError as error:
            raise self.error(str(error), *keys) from None

    def _syntax_error(self, message: str) -> LidcError:
        lines = self.text.split("\n")
        cause, _, where = message.partition(" (at ")
        found = re.match(r"line (\d+)", where)
        number = int(found[1]) if found else len(self.text.rstrip().split("\n"))
        line = lines[number - 1].strip()
        hint = "; use straight quotes" if re.search("[\u2018\u2019\u201c\u201d]", line) else ""
        if "\xa0" in lines[number - 1]:
            hint += "; retype the non-breaking space"
        return LidcError(f"{self.path}:{number}: not valid TOML ({cause}{hint}): {line[:120]}")

    def _line_of(self, keys: tuple[Key, ...]) -> int:
        """tomllib keeps no positions, so find the shortest start of the file that holds the key."""
        lines = self.text.split("\n")

        def defined_by(count: int) -> bool:
            for end in range(count, len(lines) + 1):
                try:
                    _lookup(tomllib.loads("\n".join(lines[:end])), keys)
                except tomllib.TOMLDecodeError:
                    continue  # Cut inside a value that spans lines.
                except (LookupError, TypeError):
                    return False
                return True
            return False

        count = bisect_left(range(len(lines) + 1), True, key=defined_by)
        return count if count <= len(lines) else self._line_of(keys[:-1]) or 1


def _lookup(value: Any, keys: tuple[Key, ...]) -> Any:
    for key in keys:
        value = value[key]
    return value


def _mended(cause: str, model: Any, keys: list[Key]) -> str:
    """Add advice on what to write instead."""
    if cause.startswith("invalid enum value "):
        kinds = (field.type for field in _fields(model) if [field.encode_name] == keys[-1:])
        if choices := ", ".join(dict.fromkeys(choice for kind in kinds for choice in _choices(kind))):
            return f"{cause.removeprefix('invalid enum value ')} is not one of {choices}"
    if re.fullmatch("expected (int|float|bool), got str", cause):
        return f"{cause}; write it without quotes"
    if re.fullmatch("expected str, got (int|float|bool)", cause):
        return f"{cause}; write it in quotes, with its unit if it has one"
    return f"{cause}; put it in [brackets]" if cause == "expected array, got str" else cause


def _choices(kind: Any) -> Iterator[str]:
    for argument in typing.get_args(kind):
        yield from [argument] if isinstance(argument, str) else _choices(argument)


def _unknown(key: str, model: type[Model], keys: tuple[Key, ...]) -> str:
    """A key that was added at the end of a file lands in its last table, so say where it belongs."""
    tables = [".".join(map(str, (*keys, *table))) for table in _tables_with(key, model)]
    if not tables:
        return f"unknown key.{suggestion(key, (field.encode_name for field in _fields(model)))}".rstrip(".")
    places = (
        f"under [{table}]" if table else "at the top of the file, above every [table]" for table in tables
    )
    return f"unknown key here; it belongs {' or '.join(places)}"


def _tables_with(key: str, model: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(model, type) and issubclass(model, msgspec.Struct):
        for field in msgspec.structs.fields(model):
            if field.encode_name == key:
                yield ()
            yield from ((field.encode_name, *table) for table in _tables_with(key, field.type))
    for argument in typing.get_args(model):
        yield from _tables_with(key, argument)


def _fields(model: Any) -> Iterator[msgspec.structs.FieldInfo]:
    if isinstance(model, type) and issubclass(model, msgspec.Struct):
        for field in msgspec.structs.fields(model):
            yield field
            yield from _fields(field.type)
    for argument in typing.get_args(model):
        yield from _fields(argument)
