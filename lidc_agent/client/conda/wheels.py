"""Locks an environment's pip packages as wheels for the cluster's platform. Only the worker imports it.

uv resolves them, because pip would judge markers such as `sys_platform` by this machine. pip leaves alone what conda
has installed, and so must we. So uv gets each of conda's Python packages as an empty wheel with its metadata.
"""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging import tags
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from rattler.package_streaming import PackageArchive
from uv import find_uv_bin

from lidc_agent.client.conda.lock import Package
from lidc_agent.client.conda.messages import Target
from lidc_agent.client.conda.specs import Wanted
from lidc_agent.errors import LidcError

_METADATA = r"(lib/python[\d.t]+/)?site-packages/[^/]+\.(dist-info/METADATA|egg-info(/PKG-INFO)?)"
# The versions of glibc 2 that uv has a platform for.
_UV_GLIBCS = (17, 28, *range(31, 41))
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_PIP_VARIABLES = {
    "PIP_INDEX_URL": "--index-url",
    "PIP_EXTRA_INDEX_URL": "--extra-index-url",
    "PIP_FIND_LINKS": "--find-links",
}


class Installed(NamedTuple):
    """A Python package that conda installs."""

    name: str
    version: Version
    metadata: bytes


async def installed_by(archive_path: Path) -> list[Installed]:
    """Reads the package's metadata in memory. Nothing of it is unpacked."""
    archive = await PackageArchive.from_path(archive_path)
    paths = [str(entry.relative_path) for entry in (await archive.paths_json()).paths]
    found = []
    for content in (await archive.read_files([p for p in paths if re.fullmatch(_METADATA, p)])).values():
        fields, _ = parse_email(content or b"")
        try:
            found.append(
                Installed(canonicalize_name(fields["name"]), Version(fields["version"]), content or b"")
            )
        except (KeyError, InvalidVersion):
            continue  # pip does not count it as installed either.
    return found


def resolve(
    wanted: Wanted,
    target: Target,
    python: str,
    free_threaded: bool,
    installed: Sequence[Installed],
    cache: Path,
) -> list[Package]:
    """`python` is the version that conda installs."""
    glibc = int(target.glibc.split(".")[1])
    kept = {one.name: one for one in installed if not _is_replaced(one, wanted.pip)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "requirements.txt").write_text("\n".join(wanted.pip), encoding="utf-8")
        stand_ins = [f"{name} @ {_empty_wheel(one, folder).as_uri()}" for name, one in kept.items()]
        (folder / "conda.txt").write_text("\n".join(stand_ins), encoding="utf-8")
        nearest_glibc = max((minor for minor in _UV_GLIBCS if minor <= glibc), default=17)
        platform = f"{target.processor}-manylinux_2_{nearest_glibc}"
        command = [
            *(
                find_uv_bin(),
                "pip",
                "compile",
                "requirements.txt",
                "--constraints=conda.txt",
                "--format=pylock.toml",
            ),
            *(f"--python={sys.executable}", f"--python-version={python}", f"--python-platform={platform}"),
            # As pip does, take the best version from any index.
            *("--only-binary=:all:", "--index-strategy=unsafe-best-match", "--no-python-downloads"),
            *(f"--cache-dir={cache / 'uv'}", "--no-progress", "--color=never", *_index_options(wanted)),
        ]
        ran = subprocess.run(
            command, cwd=folder, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL
        )
        if ran.returncode:
            raise LidcError(
                f"the pip packages cannot be locked for {target.platform} and Python {python}:\n"
                f"{textwrap.indent(ran.stderr.strip(), '    ')}\n"
                "Only wheels can travel, and a package that conda installs stays at conda's version unless you "
                "name another under `pip:`."
            )
        supported = _tags(python, free_threaded, target.processor, glibc)
        resolved = tomllib.loads(ran.stdout).get("packages", [])
        return [_best_wheel(one, supported, folder) for one in resolved if one["name"] not in kept]


def _is_replaced(installed: Installed, requirements: Sequence[str]) -> bool:
    """Whether the user asks pip for another version than conda's, or for a particular file."""
    for line in requirements:
        try:
            asked = Requirement(line.partition(" --")[0])
        except InvalidRequirement:
            if canonicalize_name(line.rpartition("/")[2].partition("-")[0]) == installed.name:
                return True
            continue
        if canonicalize_name(asked.name) == installed.name and (
            asked.url or not asked.specifier.contains(installed.version, prereleases=True)
        ):
            return True
    return False


def _empty_wheel(installed: Installed, folder: Path) -> Path:
    """conda has met the package's own needs, so the wheel lists only those of its extras."""
    fields, _ = parse_email(installed.metadata)
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {installed.name}",
        f"Version: {installed.version}",
        *(f"Provides-Extra: {extra}" for extra in fields.get("provides_extra", ())),
        *(
            f"Requires-Dist: {need}"
            for need in fields.get("requires_dist", ())
            if re.search(r";.*\bextra\b", need)
        ),
    ]
    stem = f"{installed.name.replace('-', '_')}-{installed.version}"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
    return path


def _index_options(wanted: Wanted) -> list[str]:
    """uv does not read pip's variables."""
    names_index = any(option.startswith("--index-url") for option in wanted.pip_options)
    from_variables = [
        f"{option}={os.path.abspath(value) if os.path.exists(value) else value}"
        for variable, option in _PIP_VARIABLES.items()
        for value in os.environ.get(variable, "").split()
        if not (names_index and option == "--index-url") and ("://" in value or os.path.exists(value))
    ]
    return list(dict.fromkeys([*from_variables, *wanted.pip_options]))


def _tags(python: str, free_threaded: bool, processor: str, glibc: int) -> list[tags.Tag]:
    """The tags of the wheels that the cluster can use, the best first."""
    version = Version(python).release[:2]
    interpreter = f"cp{version[0]}{version[1]}"
    abi = interpreter + ("t" if free_threaded else "m" if version < (3, 8) else "")
    systems = [
        name for minor in range(glibc, 4, -1) for name in (f"manylinux_2_{minor}", _OLD_TAGS.get(minor))
    ]
    platforms = [f"{system}_{processor}" for system in (*filter(None, systems), "linux")]
    return [
        *tags.cpython_tags(version, [abi], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]


def _best_wheel(resolved: dict[str, Any], supported: list[tags.Tag], folder: Path) -> Package:
    files = [*resolved.get("wheels", ()), *([resolved["archive"]] if "archive" in resolved else ())]
    wheels = [
        Package(
            file.get("url") or (folder / file["path"]).resolve().as_uri(),
            file.get("hashes", {}).get("sha256", ""),
            size_bytes=file.get("size", 0),
        )
        for file in files
    ]
    by_tag = {
        tag: wheel
        for wheel in wheels
        if wheel.file_name.endswith(".whl")
        for tag in parse_wheel_filename(wheel.file_name)[3]
    }
    for tag in supported:
        if tag in by_tag:
            return by_tag[tag]
    raise LidcError(
        f"the pip package {resolved['name']} has no wheel for {supported[0]}; take it from a conda channel, "
        "or build a wheel and list that file"
    )
