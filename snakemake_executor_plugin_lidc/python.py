"""Works out the Python that a step needs, from what it imports and what is installed here.

The interpreter and compiled packages here may not suit the cluster, so it gets the same versions as a conda
environment, built for its own platform. Snakemake and the user's own modules are plain Python, and go as they are.
"""

import ast
import importlib.util
import marshal
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from snakemake_executor_plugin_lidc.model import OWN_FOLDER, is_system_path

SAME_VERSION = f"python={sys.version_info.major}.{sys.version_info.minor}"
# Where a job has the archive of the packages below.
LIBRARY = f"{OWN_FOLDER}/library.zip"
# What a script's preamble, shell() and expand() import. Those that have compiled parts work without them.
_IN_LIBRARY = (
    "snakemake",
    "snakemake_interface_common",
    "snakemake_interface_executor_plugins",
    "snakemake_interface_logger_plugins",
    "snakemake_interface_storage_plugins",
    "cloudpickle",
    "tenacity",
    "throttler",
    "wrapt",
)
_FOR_DEVELOPERS = re.compile(r"all|.*(test|dev|doc|lint|typ|build|bench).*")


@dataclass
class Needs:
    # As NAME==VERSION.
    pip: set[str] = field(default_factory=set)
    # The files of modules that no index has.
    sources: set[str] = field(default_factory=set)


def search_path(folder: str | None = None) -> list[str]:
    """For the job's `sys.path`: the library, a script's folder, and the places where the user has her own modules."""
    own = [os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry) and not _is_installed(entry)]
    here = "" if is_system_path(os.getcwd()) else os.getcwd()
    folders = [folder, *own] if here else [os.path.relpath(one) for one in ([folder] if folder else []) + own]
    return [os.path.join(here, LIBRARY), *filter(None, folders)]


def is_this_python(program: str) -> bool:
    found = shutil.which(program)
    return bool(found and os.path.dirname(found) == os.path.dirname(sys.executable))


def imports_of(source: str) -> set[str]:
    found = set()
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.add(node.module)
    return {name.partition(".")[0] for name in found}


@cache
def needs_of(modules: frozenset[str], folder: str | None) -> Needs:
    """`folder` is that of the script which imports them. A module that is not found here is left to fail there."""
    needs, seen, ahead = Needs(), {*sys.stdlib_module_names, *_IN_LIBRARY, "__main__"}, set(modules)
    while ahead := ahead - seen:
        seen.add(name := ahead.pop())
        beside = PathFinder.find_spec(name, [folder]) if folder else None
        indexed = [one for one in _distributions().get(name, ()) if _is_from_an_index(one)]
        if indexed and not (beside and beside.origin):
            needs.pip.update(pin for one in indexed for pin in _pins(one))
            continue
        for path in _files_of(beside or _find(name)):
            needs.sources.add(str(path))
            if path.suffix == ".py":
                ahead |= imports_of(path.read_text(errors="replace"))
    return needs


def write_library(path: Path) -> None:
    """The same installation gives the same bytes, so the archive crosses the network once."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in _IN_LIBRARY:
            for folder in getattr(_find(name), "submodule_search_locations", None) or ():
                for file in sorted(Path(folder).rglob("*.py")):
                    inner = str(file.relative_to(Path(folder).parent))
                    archive.writestr(zipfile.ZipInfo(inner), source := file.read_bytes())
                    archive.writestr(zipfile.ZipInfo(f"{inner}c"), _compiled(file, source))


def _compiled(file: Path, source: bytes) -> bytes:
    """A .pyc that is not checked against its source. Another version of Python ignores it."""
    cached = Path(importlib.util.cache_from_source(str(file)))
    is_fresh = cached.exists() and cached.stat().st_mtime >= file.stat().st_mtime
    code = cached.read_bytes()[16:] if is_fresh else marshal.dumps(compile(source, file.name, "exec"))
    return importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source) + code


def _is_installed(folder: str) -> bool:
    path = Path(folder).absolute()
    prefixes = (Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return path.name in ("site-packages", "dist-packages") or any(map(path.is_relative_to, prefixes))


def _find(name: str) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return importlib.util.find_spec(name)
    return None


def _files_of(spec: ModuleSpec | None) -> Iterator[Path]:
    if spec and spec.submodule_search_locations:
        for folder in spec.submodule_search_locations:
            # A folder with no __init__.py may be data that only shares the module's name.
            paths = Path(folder).rglob("*" if spec.origin else "*.py")
            yield from (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    elif spec and spec.origin and os.path.isfile(spec.origin):
        yield Path(spec.origin)


@cache
def _distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _is_from_an_index(name: str) -> bool:
    """conda notes the folder that it built a package in, which says nothing of where its source is."""
    found = metadata.distribution(name)
    return (found.read_text("INSTALLER") or "").strip() == "conda" or not found.read_text("direct_url.json")


@cache
def _pins(name: str) -> frozenset[str]:
    """The distribution, what it requires, and its optional parts that are installed, such as openpyxl for pandas."""
    extras = metadata.metadata(name).get_all("Provides-Extra") or ()
    pins: dict[str, str] = {}
    ahead = [(name, [extra for extra in extras if not _FOR_DEVELOPERS.fullmatch(extra)])]
    while ahead:
        name, wanted = ahead.pop()
        with suppress(metadata.PackageNotFoundError):
            if (
                (key := canonicalize_name(name)) not in pins
                and key != "snakemake"
                and _is_from_an_index(name)
            ):
                pins[key] = metadata.version(name).partition("+")[0]
                ahead += [(one.name, list(one.extras)) for one in _requirements(name, wanted)]
    return frozenset(f"{key}=={version}" for key, version in pins.items())


def _requirements(name: str, extras: Iterable[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, metadata.requires(name) or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement
