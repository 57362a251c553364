"""Reads and checks an app file, and returns an `App`."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from lidc_agent.apps import placeholders, user_command
from lidc_agent.apps.declaration import as_text, read_params
from lidc_agent.errors import LidcError, suggestion
from lidc_agent.protocol.codec import Text
from lidc_agent.protocol.offer import (
    MAX_OUTPUT_CHARS,
    MAX_OUTPUTS,
    Alternatives,
    AppName,
    AppVersion,
    Offer,
    Param,
)
from lidc_agent.protocol.request import COMMAND_APP
from lidc_agent.protocol.resources import Resources
from lidc_agent.tomlfile import Key, TomlFile
from lidc_agent.units import parse_duration, parse_mib

Command = tuple[str | tuple[str, ...], ...]
_DnsLabel = Annotated[str, Meta(pattern=r"\A[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]


@dataclass(frozen=True)
class Site:
    """What only this cluster needs to know. It is never announced, and is outside the app's digest.

    It is part of the digest under which results are cached, so a new field empties every cache.
    """

    env: Mapping[str, str] = field(default_factory=dict)
    binds: tuple[str, ...] = ()
    partition: str | None = None
    setup: tuple[str, ...] = ()
    # In place of the app's own, as for a mirror or a file on disk.
    image: str | None = None


class Service(Struct, frozen=True, forbid_unknown_fields=True):
    """A Kubernetes Service that answers requests, in place of a command."""

    name: _DnsLabel
    namespace: _DnsLabel | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] = 80
    path: Annotated[str, Meta(pattern=r"\A/[!-~]*\Z")] = "/"


@dataclass(frozen=True)
class App:
    """An app as its own cluster knows it: the public offer, and how to run it."""

    offer: Offer
    # Empty for a service.
    command: Command
    # Globs, relative to the working folder. The file that `stdout` names is among them.
    outputs: tuple[str, ...] = ()
    stdout: str | None = None
    image: str | None = None
    site: Site = field(default_factory=Site)
    network: bool = False
    service: Service | None = None
    shared: Mapping[str, Any] = field(default_factory=dict)
    # The program that does the work, if the command is a script around it.
    wraps: str | None = None
    # `mpi` under [site]: users' own code may run on several nodes, and so reach whatever those can.
    allows_mpi: bool = False
    # For one job of `command`: its program's name in messages, and `user_command.mounts`.
    shown_as: str | None = None
    mounts: tuple[tuple[PurePosixPath, PurePosixPath], ...] = ()
    # The built conda environment that it sees, read-only, at `user_command.CONDA_PREFIX`.
    conda_prefix: Path | None = None

    def definition(self) -> str:
        """The app as a file, without this site's table and comments."""
        import tomlkit

        return tomlkit.dumps(self.shared)

    @property
    def image_param(self) -> str | None:
        """The parameter by which the user names the image, if the app lets them."""
        found = placeholders.find(self.image or "")
        return found[0].name if found else None


class _ResourcesTable(Struct, frozen=True, forbid_unknown_fields=True):
    cpu: Annotated[int, Meta(ge=1, le=2**20)] = 1
    gpu: Annotated[int, Meta(ge=0, le=2**20)] = 0
    # A bare number is accepted here, so that the error can say that it needs a unit.
    mem: str | int | float = "512MiB"
    disk: str | int | float = "0B"
    time: str | int | float | None = None


class _SiteTable(Struct, frozen=True, forbid_unknown_fields=True):
    env: dict[str, Any] = {}
    binds: tuple[str, ...] = ()
    partition: str | None = None
    setup: tuple[str, ...] = ()
    image: str | None = None
    mpi: bool = False


class _AppFile(Struct, forbid_unknown_fields=True):
    name: str
    command: Command | None = None
    service: Service | None = None
    wraps: Annotated[str, Meta(min_length=1)] | None = None
    version: str = ""
    description: Text = ""
    outputs: tuple[str, ...] = ()
    stdout: str | None = None
    image: str | None = None
    cache: bool = False
    network: bool = False
    user_code: bool = False
    runs_commands: bool = False
    params: dict[str, Any] = {}
    one_of: Annotated[tuple[Alternatives, ...], Meta(max_length=16)] = ()
    resources: _ResourcesTable = _ResourcesTable()
    site: _SiteTable = _SiteTable()


def read_app(path: Path) -> App:
    """Raise LidcError with the file, the line and the cause, if anything in it is wrong."""
    file = TomlFile(path)
    _check_common_mistakes(file)
    written = file.convert(_AppFile)
    _refuse_nul(file, file.data)
    _check_name_and_version(file)
    params = read_params(file)
    outputs, stdout = _read_outputs(file, written)
    if written.runs_commands:
        _check_runs_commands(file, written)
        params, written.command = user_command.PARAMS, user_command.COMMAND
    elif written.service:
        _check_service(file, written, outputs)
    else:
        _check_command(file, written.command, params)
    _check_image(file, written, params)
    _check_alternatives(file, written.one_of, params)
    resources, runtime_s = _read_resources(file, written.resources)

    offer = Offer(
        written.name,
        written.version,
        b"",
        params,
        resources,
        runtime_s,
        written.description,
        written.user_code,
        written.cache,
        written.one_of,
        runs_commands=written.runs_commands,
    )
    # Taken over what the file means, so that comments, key order and units make no difference.
    meaning = (
        offer,
        written.command,
        outputs,
        stdout,
        written.image,
        written.network,
        written.service,
        # Left out unless it is set, so that the digests which jobs and results are stored under stay valid.
        *([written.wraps] if written.wraps else []),
    )
    digest = hashlib.sha256(msgspec.json.encode(meaning, order="sorted")).digest()
    named = [path for path in outputs if not set(path) & set("*?[{") and len(path) <= MAX_OUTPUT_CHARS]
    offer = msgspec.structs.replace(offer, digest=digest, outputs=tuple(named[:MAX_OUTPUTS]))
    site = _read_site(file, written.site)
    shared = {key: value for key, value in file.data.items() if key != "site"}
    return App(
        offer,
        written.command or (),
        outputs,
        stdout,
        written.image,
        site,
        written.network,
        written.service,
        shared,
        written.wraps,
        written.site.mpi,
    )


def parse_app(text: str) -> App:
    """Read a definition that is not in a file. Errors call it app.toml."""
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "app.toml")
        path.write_text(text, encoding="utf-8")
        try:
            return read_app(path)
        except LidcError as error:
            raise LidcError(str(error).removeprefix(f"{folder}/")) from None


def _check_common_mistakes(file: TomlFile) -> None:
    if isinstance(file.data.get("version"), int | float):
        raise file.error('put it in quotes, as in version = "2.10"; as a number, 2.10 is 2.1', "version")
    if isinstance(file.data.get("command"), str):
        raise file.error('write it as a list of arguments, such as ["wc", "-l", "{input}"]', "command")


def _refuse_nul(file: TomlFile, value: object, *keys: Key) -> None:
    if isinstance(value, str) and "\0" in value:
        raise file.error("contains a NUL character", *keys)
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_nul(file, inner, *keys, key)


def _check_name_and_version(file: TomlFile) -> None:
    for key, model, rule in (
        ("name", AppName, "use up to 64 letters, digits and . _ + -, beginning with a letter or digit"),
        ("version", AppVersion, "use up to 32 letters, digits and . _ + -"),
    ):
        try:
            msgspec.convert(file.data.get(key, ""), model)
        except msgspec.ValidationError:
            raise file.error(rule, key) from None


def _check_runs_commands(file: TomlFile, written: _AppFile) -> None:
    if written.name != COMMAND_APP or not written.user_code:
        raise file.error(f'this goes with name = "{COMMAND_APP}" and user_code = true', "runs_commands")
    for key in ("command", "service", "wraps", "outputs", "stdout", "params", "one_of", "cache", "image"):
        if key in file.data:
            raise file.error("this app takes that from each user; only [site] may name a default image", key)


def _check_service(file: TomlFile, written: _AppFile, outputs: tuple[str, ...]) -> None:
    if written.command is not None:
        raise file.error("an app has a command or a service, not both", "service")
    if len(outputs) != 1 or re.search(r"[*?\[]", outputs[0]):
        raise file.error(
            'name the one file that the reply becomes, as in outputs = ["reply.json"]', "service"
        )


def _check_image(file: TomlFile, written: _AppFile, params: Mapping[str, Param]) -> None:
    for found in placeholders.find(written.image or ""):
        param = params.get(found.name)
        if not (found.is_whole_argument and param and param.type == "string") or found.is_switch:
            raise file.error('write a fixed image, or one string parameter alone, as in "{image}"', "image")
        if param.optional and param.default is None:
            raise file.error(f"{found.name} names the image, so give it a default, or require it", "image")
        if not written.user_code:
            raise file.error("the user chooses this image, so the app needs user_code = true", "image")


def _check_alternatives(
    file: TomlFile, groups: tuple[Alternatives, ...], params: Mapping[str, Param]
) -> None:
    for index, group in enumerate(groups):
        if len(set(group)) < len(group):
            raise file.error("names a parameter twice", "one_of", index)
        for name in group:
            if name not in params or not params[name].optional or params[name].default is not None:
                raise file.error(f"{name} must be an optional parameter with no default", "one_of", index)


def _check_command(file: TomlFile, command: Command | None, params: Mapping[str, Param]) -> None:
    if command is None:
        raise file.error("the key 'command' is missing")
    if not command or not isinstance(command[0], str) or not command[0]:
        raise file.error("must begin with the program to run", "command")
    if command[0] != "{python}" and placeholders.find(command[0]):
        raise file.error("the program cannot be a placeholder, other than {python}", "command", 0)
    for index, item in enumerate(command):
        with file.at("command", index):
            for argument in (item,) if isinstance(item, str) else item:
                for found in placeholders.find(argument):
                    _check_placeholder(found, params, in_inner_list=not isinstance(item, str))


def _check_placeholder(
    found: placeholders.Placeholder, params: Mapping[str, Param], in_inner_list: bool
) -> None:
    name = found.name
    param = params.get(found.name)
    if param is None and name not in placeholders.BUILT_IN:
        raise LidcError(
            f"unknown placeholder {{{name}}}; declare it under [params], or write {{{{{name}}}}} for the "
            f"text itself.{suggestion(name, [*params, *placeholders.BUILT_IN])}".rstrip(".")
        )
    if found.is_switch:
        if param is None or not in_inner_list:
            raise LidcError(f'{{{name}?}} needs a parameter and an inner list: ["--flag", "{{{name}?}}"]')
    elif param is not None:
        if param.optional and param.default is None and not in_inner_list:
            raise LidcError(
                f'{name} is optional, so put it in an inner list such as ["--{name}", "{{{name}}}"], '
                "which is dropped when it is unset; or give it a default"
            )
        if param.type == "files" and not found.is_whole_argument:
            raise LidcError(f"{{{name}}} stands for several files, so it must be an argument by itself")


def _read_outputs(file: TomlFile, written: _AppFile) -> tuple[tuple[str, ...], str | None]:
    outputs = []
    for index, pattern in enumerate(written.outputs):
        with file.at("outputs", index):
            outputs.append(_output_path(pattern))
    stdout = None
    if written.stdout is not None:
        with file.at("stdout"):
            stdout = _output_path(written.stdout)
            if re.search(r"[*?\[]", stdout):
                raise LidcError("names one file, so it cannot have *, ? or [")
        outputs.append(stdout)
    return tuple(dict.fromkeys(outputs)), stdout


def _output_path(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise LidcError(f"{text!r} is not inside the job's working folder; use a relative path without '..'")
    if placeholders.find(text):
        raise LidcError("placeholders work only in the command; use a fixed name, or a glob in outputs")
    if any("**" in part and part != "**" for part in path.parts):
        raise LidcError("** stands for any depth of folders, so write it by itself, as in out/**/*.txt")
    return str(path)


def _read_resources(file: TomlFile, table: _ResourcesTable) -> tuple[Resources, int | None]:
    with file.at("resources", "mem"):
        memory_mib = parse_mib(str(table.mem))
        if not memory_mib:
            raise LidcError("must be more than zero")
    with file.at("resources", "disk"):
        disk_mib = parse_mib(str(table.disk))
    with file.at("resources", "time"):
        runtime_s = None if table.time is None else parse_duration(str(table.time))
    return Resources(table.cpu, memory_mib, disk_mib, table.gpu), runtime_s


def _read_site(file: TomlFile, table: _SiteTable) -> Site:
    for name, value in table.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise file.error("a variable's name is letters, digits and '_'", "site", "env", name)
        if not isinstance(value, str | int):
            raise file.error("put the value in quotes", "site", "env", name)
    for index, bind in enumerate(table.binds):
        if not re.fullmatch(r"/[^:]*|[^:]+:/[^:]*", bind):
            raise file.error("write a full path, or SOURCE:/PATH", "site", "binds", index)
    env = {name: as_text(value) for name, value in table.env.items()}
    return Site(env, table.binds, table.partition, table.setup, table.image)
