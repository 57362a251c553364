"""Reads and writes a lock: the exact files of an environment.

It is conda's own explicit format, which `conda create --file` takes too. Wheels are comments, as in conda-lock's files.
"""

import json
import re
from hashlib import sha256
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from lidc_agent.errors import UsageError
from lidc_agent.protocol.conda import PLATFORMS
from lidc_agent.protocol.data import path_problem

EXPLICIT = "@EXPLICIT"
VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# An escape in YAML or JSON can spell these, and no path or variable can hold them.
NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_ADDRESS = r"(?P<url>[a-z][a-z0-9+]*://[^#]+?)(#((sha256[:=])?(?P<sha256>[0-9a-f]{64})|(md5=)?(?P<md5>[0-9a-f]{32})))?"


class Package(Struct, frozen=True):
    url: str
    # Empty until it has been downloaded, if the list that named it gave no SHA-256.
    sha256: str = ""
    md5: str = ""
    size_bytes: int = 0

    @property
    def file_name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2]


class Lock(Struct, frozen=True):
    platform: str
    # Each comes after those that it depends on.
    packages: tuple[Package, ...]
    wheels: tuple[Package, ...] = ()
    variables: dict[str, str] = {}

    @property
    def files(self) -> tuple[Package, ...]:
        return *self.packages, *self.wheels

    @property
    def text(self) -> str:
        """It goes to other orgs, so it has no password or token."""
        lines = [
            f"# platform: {self.platform}",
            EXPLICIT,
            *(f"{without_secrets(package.url)}#{package.sha256}" for package in self.packages),
            *(
                f"# pip {wheel.file_name.partition('-')[0]} @ {without_secrets(wheel.url)}#sha256={wheel.sha256}"
                for wheel in self.wheels
            ),
            *(f"# variable {name}={json.dumps(value)}" for name, value in sorted(self.variables.items())),
        ]
        return "".join(f"{line}\n" for line in lines)

    @property
    def digest(self) -> str:
        return sha256(self.text.encode()).hexdigest()


def without_secrets(text: str) -> str:
    """Remove the logins, anaconda.org tokens and queries from the URLs in a text."""
    text = re.sub(r"(://)[^/\s]*@", r"\1", text)
    text = re.sub(r"(https?://[^/\s]+)/t/[^/\s]+(?=/)", r"\1", text)
    return re.sub(r"(https?://[^\s?]+)\?[^\s#]*", r"\1", text)


def is_lock(text: str) -> bool:
    return any(line.strip() == EXPLICIT for line in text.splitlines())


def parse_lock(text: str, source: str) -> Lock:
    """Also reads what `conda list --explicit` and `conda-lock --kind explicit` write."""
    platforms, packages, wheels, variables = set(), [], [], {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        where = f"{source}, line {number}"
        if found := re.fullmatch(r"#\s*platform:\s*(\S+)", line):
            platforms.add(found[1])
        elif found := re.fullmatch(r"#\s*pip\s+(\S+)\s*@\s*(\S+)", line):
            wheels.append(
                _package(found[2], (".whl",), f"{where}: the pip package {found[1]} is not a wheel")
            )
        elif found := re.fullmatch(rf'#\s*variable ({VARIABLE_NAME})=(".*")', line):
            try:
                variables[found[1]] = json.loads(found[2])
            except ValueError:
                raise UsageError(f"{where}: the value of {found[1]} is damaged") from None
            if NOT_TEXT.search(variables[found[1]]):
                raise UsageError(f"{where}: the value of {found[1]} is not text")
        elif line and line != EXPLICIT and not line.startswith("#"):
            packages.append(
                _package(line, (".conda", ".tar.bz2"), f"{where} is not the URL of a conda package")
            )
    if not packages:
        raise UsageError(f"{source} lists no packages")
    folders = {package.url.split("/")[-2] for package in packages}
    platforms |= {folder for folder in folders if re.fullmatch(r"(linux|osx|win)-\w+", folder)}
    if len(platforms) > 1 or not platforms <= set(PLATFORMS):
        raise UsageError(
            f"{source} is for {' and '.join(sorted(platforms))}, and jobs run on one of {', '.join(PLATFORMS)}; "
            "give the environment.yml, which is solved for the cluster"
        )
    lock = Lock(next(iter(platforms), PLATFORMS[0]), tuple(packages), tuple(wheels), variables)
    if len({package.file_name for package in lock.files}) < len(lock.files):
        raise UsageError(f"{source} lists a package twice")
    return lock


def _package(address: str, suffixes: tuple[str, ...], complaint: str) -> Package:
    found = re.fullmatch(_ADDRESS, address)
    if found is None:
        raise UsageError(complaint)
    package = Package(found["url"], found["sha256"] or "", found["md5"] or "")
    try:
        name = package.file_name
    except ValueError:
        raise UsageError(complaint) from None
    if not name.endswith(suffixes) or path_problem(name):
        raise UsageError(complaint)
    return package
