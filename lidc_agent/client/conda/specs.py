"""Reads what `--conda` was given: packages, an environment.yml, a list of packages, or a lock. These calls block."""

import io
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit
from msgspec import Struct, field

from lidc_agent.client.conda.lock import NOT_TEXT, VARIABLE_NAME, Lock, is_lock, parse_lock, without_secrets
from lidc_agent.errors import UsageError, suggestion

Source = str | os.PathLike[str]
MAX_FILE_BYTES = 4 * 2**20
_SUFFIXES = (".yml", ".yaml", ".lock", ".txt")
_KEYS = ("name", "channels", "dependencies", "prefix", "variables")
# pip's options that say where packages come from or which to choose, by each of their spellings.
_PIP_OPTIONS = {
    "-i": "--index-url",
    "--index-url": "--index-url",
    "--extra-index-url": "--extra-index-url",
    "-f": "--find-links",
    "--find-links": "--find-links",
    "-c": "--constraints",
    "--constraint": "--constraints",
    "--trusted-host": "--allow-insecure-host",
    "--no-index": "--no-index",
    "--no-deps": "--no-deps",
    "--pre": "--prerelease=allow",
}
# These make no difference where only wheels are installed, into a new environment.
_IDLE_PIP_OPTIONS = (
    "--only-binary",
    "--prefer-binary",
    "--no-cache-dir",
    "--upgrade",
    "-U",
    "--require-hashes",
)


class Wanted(Struct):
    """An environment as the user describes it."""

    specs: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)
    # As uv spells them.
    pip_options: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    channel_alias: str = ""
    # The files and folders on this machine that it draws on. When one changes, it is solved again.
    local_paths: list[str] = field(default_factory=list)


def read(sources: Sequence[Source]) -> Wanted | Lock:
    wanted = Wanted()
    for source in sources:
        if not _is_file(source):
            wanted.specs += _split(str(source))
            continue
        path = Path(os.path.expanduser(source))
        text = _text_of(path)
        if is_lock(text):
            if len(sources) > 1:
                raise UsageError(
                    f"{path} is a lock, which is a whole environment; give no other --conda with it"
                )
            return parse_lock(text, str(path))
        if path.suffix.lower() == ".txt" and not re.search(r"^dependencies\s*:", text, re.MULTILINE):
            _add_list(wanted, text, path)
        else:
            _add_environment_file(wanted, text, path)
    if not (wanted.specs or wanted.pip):
        raise UsageError("--conda names no packages; write them as in --conda 'python=3.12 numpy'")
    _add_conda_settings(wanted)
    return wanted


def _is_file(source: Source) -> bool:
    if not isinstance(source, str) or source.lower().endswith(_SUFFIXES):
        return True
    return "/" in source and "::" not in source and "://" not in source


def _split(text: str) -> list[str]:
    """`python >=3.10, <3.13 numpy, scipy 1.14` has three packages: a version never begins with a letter."""
    parts = re.split(r"[\s,]+(?=[A-Za-z_/])(?![^\[]*\])", text.strip())
    return [part for part in parts if part]


def _text_of(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise UsageError(
            f"{path} is a folder, and an installed environment cannot travel. Describe it with "
            f"`conda env export --from-history -p {shlex.quote(str(path))} > environment.yml`, and give that file"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup if content else ""
    if len(content) > MAX_FILE_BYTES or text is None or NOT_TEXT.search(text):
        raise UsageError(f"{path} is not an environment.yml, a list of packages or a lock")
    return text


def _lines(text: str) -> Iterator[str]:
    joined = re.sub(r"\\\r?\n", " ", text)
    return filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in joined.splitlines()))


def _add_list(wanted: Wanted, text: str, path: Path) -> None:
    """One package on each line. `conda list --export` gives pip's packages the build `pypi_0`."""
    for line in _lines(text):
        if line.startswith("-"):
            raise UsageError(
                f"{path} is for pip; list it in an environment.yml under `- pip:`, as `- -r {path.name}`"
            )
        if found := re.fullmatch(r"([^=]+)=([^=]+)=pypi_0", line):
            wanted.pip.append(f"{found[1]}=={found[2]}")
        else:
            wanted.specs.append(line)


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so 3.10 stays 3.10. Of two equal keys, YAML would silently drop the first."""

    def construct_scalar(self, node: Any) -> str:
        if NOT_TEXT.search(text := str(super().construct_scalar(node))):
            raise yaml.MarkedYAMLError(problem=f"{text[:100]!a} is not text", problem_mark=node.start_mark)
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is there twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _load_yaml(text: str, path: Path) -> object:
    # Text that was copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|[:-])[ \xa0]+", lambda found: found[0].replace("\xa0", " "), text)
    try:
        documents = [one for one in yaml.load_all(io.StringIO(text), _Loader) if one]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; YAML allows spaces here, and no tabs" if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not an environment.yml, a list of packages or a lock") from None
    if len(documents) > 1:
        raise UsageError(f"{path} has several YAML documents; keep one")
    return documents[0] if documents else {}


def _add_environment_file(wanted: Wanted, text: str, path: Path) -> None:
    document = _load_yaml(text, path)
    if not isinstance(document, dict):
        raise UsageError(f"{path} has no `dependencies:`; a plain list of packages goes in a file named .txt")
    if "version" in document and ("package" in document or "packages" in document):
        raise UsageError(
            f"{path} is another tool's lock; give it in conda's explicit format, or the environment.yml"
        )
    for key in document.keys() - _KEYS:
        if key == "pip":
            raise UsageError(f"{path}: `pip:` belongs in the list of dependencies, as `- pip:`")
        if hint := suggestion(key, ("channels", "dependencies", "variables")):
            raise UsageError(f"{path}: there is no key {key!r}.{hint}")
    if not document.get("dependencies"):
        raise UsageError(f"{path} lists no `dependencies:`")
    for channel in _texts(document.get("channels"), "channels", path):
        wanted.channels.append(_channel(wanted, channel, path.parent))
    for item in _items(document["dependencies"], "dependencies", path):
        _add_dependency(wanted, item, path)
    variables = document.get("variables") or {}
    if not isinstance(variables, dict):
        raise UsageError(f"{path}: write `variables` as lines of `NAME: VALUE`")
    for name, value in variables.items():
        if not (re.fullmatch(VARIABLE_NAME, name) and isinstance(value, str)):
            raise UsageError(f"{path}: {name!r} under `variables` is not a variable with one value")
        wanted.variables[name] = value


def _add_dependency(wanted: Wanted, item: object, path: Path) -> None:
    if isinstance(item, str):
        if " - " in item:
            raise UsageError(
                f"{path}: {item!r} is several lines run together; check their indent and `- pip:`"
            )
        wanted.specs.append(item.strip())
        return
    if not isinstance(item, dict):
        raise UsageError(f"{path}: {item!r} under `dependencies` is not a package")
    for key, value in item.items():
        if key == "pip":
            for line in _texts(value, "pip", path):
                _add_pip_line(wanted, line, path, ())
        elif key in ("sel(linux)", "sel(unix)"):
            _add_dependency(wanted, value, path)
        elif key not in ("sel(osx)", "sel(win)"):
            raise UsageError(f"{path}: `{key}:` under `dependencies` is not a package; write NAME=VERSION")


def _items(value: object, key: str, path: Path) -> list[object]:
    if value and not isinstance(value, list):
        raise UsageError(f"{path}: `{key}` must be a list, with `- ` before each item")
    return [item for item in value if item] if isinstance(value, list) else []


def _texts(value: object, key: str, path: Path) -> Iterator[str]:
    for item in _items(value, key, path):
        if not isinstance(item, str):
            raise UsageError(f"{path}: {item!r} under `{key}` must be one line of text")
        yield item.strip()


def _channel(wanted: Wanted, name: str, folder: Path) -> str:
    name = os.path.expandvars(name)
    if not name.startswith((".", "/", "~", "file://")):
        return name
    local = (folder / Path(os.path.expanduser(name.removeprefix("file://")))).resolve()
    wanted.local_paths += sorted(map(str, local.glob("*/repodata.json")))
    return local.as_uri()


def _add_pip_line(wanted: Wanted, line: str, path: Path, including: tuple[Path, ...]) -> None:
    line = os.path.expandvars(line)
    if not line.startswith("-"):
        wanted.pip.append(_requirement(wanted, line, path))
        return
    found = re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line)
    option, value = (found[1], found[2].strip("'\"")) if found else (line, "")
    if option in ("-r", "--requirement"):
        inner = path.parent / value.removeprefix("file:")
        if inner.resolve() in including:
            raise UsageError(f"{inner} includes itself")
        for inner_line in _lines(_text_of(inner)):
            _add_pip_line(wanted, inner_line, inner, (*including, inner.resolve()))
    elif option in ("-e", "--editable"):
        raise _not_a_wheel(line, path)
    elif (
        option in ("--no-deps", "--no-index", "--pre", *_IDLE_PIP_OPTIONS)
        and value
        and option != "--only-binary"
    ):
        raise UsageError(f"{path}: put {option} and {value} on lines of their own")
    elif option in _PIP_OPTIONS:
        if _PIP_OPTIONS[option] in ("--find-links", "--constraints") and "://" not in value:
            value = str((path.parent / value).resolve())
            wanted.local_paths.append(value)
        wanted.pip_options.append(f"{_PIP_OPTIONS[option]}={value}" if value else _PIP_OPTIONS[option])
    elif option not in _IDLE_PIP_OPTIONS:
        raise UsageError(
            f"{path}: pip's option `{without_secrets(line)}` cannot be used for a locked environment"
        )


def _requirement(wanted: Wanted, line: str, path: Path) -> str:
    """Code that must be built would be built for this machine, and not for the cluster. So only wheels can travel."""
    place = re.sub(r"\A[\w.\[\], -]+@\s*", "", re.split(r";|\s--", line)[0]).strip()
    if not (place.startswith((".", "~")) or "/" in place or place.endswith((".whl", ".tar.gz", ".zip"))):
        return line
    if not re.search(r"\.whl([#?\[].*)?\Z", place) or re.match(r"\w+\+", place):
        raise _not_a_wheel(line, path)
    if "://" in place and not place.startswith("file://"):
        return line
    local = (path.parent / Path(os.path.expanduser(place.removeprefix("file://")))).resolve()
    wanted.local_paths.append(str(local))
    return line.replace(place, local.as_uri())


def _not_a_wheel(line: str, path: Path) -> UsageError:
    return UsageError(
        f"{path}: the pip package `{without_secrets(line)}` is source code, and only wheels can be locked. "
        "Build it with `pip wheel --no-deps`, and list the .whl file in its place"
    )


def _add_conda_settings(wanted: Wanted) -> None:
    """The user's own conda settings give the mirror, and the channels if the environment names none."""
    path = Path(os.path.expanduser(os.environ.get("CONDARC") or "~/.condarc"))
    found = _load_yaml(_text_of(path), path) if path.is_file() else {}
    settings = found if isinstance(found, dict) else {}
    wanted.channel_alias = os.environ.get("CONDA_CHANNEL_ALIAS") or str(settings.get("channel_alias", ""))
    if not wanted.channels:
        from_variable = os.environ.get("CONDA_CHANNELS", "").replace(",", " ").split()
        names = from_variable or _texts(settings.get("channels"), "channels", path)
        wanted.channels = [_channel(wanted, name, Path()) for name in names]
