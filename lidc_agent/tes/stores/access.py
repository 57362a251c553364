"""Decides whether a user's task may read or write a URL, and through which of the admin's stores."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.tes import Store
from lidc_agent.tes.stores.disk import DiskPlace
from lidc_agent.tes.stores.https import HttpsPlace
from lidc_agent.tes.stores.interface import Place

# A password may have been pasted with its slashes, so a colon that no port follows begins one.
_LOGIN = re.compile(r"\A(\w+://)(?:[^/?#:\[]*:(?!\d+(?:[/?#]|\Z)).*@|[^/?#]*@)", re.DOTALL)


class Forbidden(LidcError):
    """The URL is in no store that the user may use in that way."""


def shown(url: str) -> str:
    """Without the parts that may hold a secret: a login, a query and a fragment."""
    url = _LOGIN.sub(r"\1", url)
    return (url if url.startswith(("/", "file:", "s3:")) else re.split("[?#]", url)[0])[:500]


def below(url: str, inner: str) -> str:
    """The URL of a path in the folder that `url` names."""
    if not inner:
        return url
    if url.startswith(("/", "s3:")):
        return f"{url.rstrip('/')}/{inner}"
    # A file's URL has no query or fragment, so there both marks are part of a name.
    path, mark, query = (url, "", "") if url.startswith("file:") else url.partition("#")[0].partition("?")
    return f"{path.rstrip('/')}/{quote(inner)}{mark}{query}"


def canonical(url: str) -> tuple[str, ...]:
    """Equal for the spellings of one place."""
    origin, parts = _split(url)
    query = urlsplit(url).query if origin.startswith("https:") else ""
    return origin, query, *(part for part in parts if part not in ("", "."))


def _split(url: str) -> tuple[str, list[str]]:
    """The scheme with the server or bucket, and the parts of the path. A bare path and an S3 key are literal."""
    try:
        if url.startswith("/"):
            origin, path = "file://", url
        elif found := re.fullmatch(r"file:(?://(?:localhost)?)?(/.*)", url, re.DOTALL):
            origin, path = "file://", unquote(found[1], errors="strict")
        elif found := re.fullmatch(r"(s3://[^/]+)(.*)", url, re.DOTALL):
            origin, path = found[1], found[2]
        elif url.startswith("https://") and re.fullmatch(r"[!-~]+", url):
            # The library's complaint about a port would quote it, and it may be the start of a password.
            if _LOGIN.match(url):
                raise ValueError("it has a login")
            parts = urlsplit(url)
            origin, path = f"https://{parts.hostname}:{parts.port or 443}", unquote(parts.path)
            # Some servers decode twice, take a backslash for a slash, or drop what follows a semicolon.
            if re.search(r"%2f|%5c|%25(25|2e|2f|5c)|\\", parts.path, re.IGNORECASE) or "/..;" in path:
                raise ValueError("a server could read its path in another way")
        else:
            raise ValueError("write a path, file:///PATH, s3://BUCKET/KEY or a percent-encoded https:// URL")
        if ".." in path.split("/") or re.search("[\0-\x1f]", path):
            raise ValueError("it has '..' or a control character")
    except ValueError as error:
        raise UsageError(f"the URL {shown(url)!r} cannot be used: {error}") from None
    return origin, path.split("/")[1:]


class Access:
    """One user's stores, by the settings that are in force at each call."""

    def __init__(self, folder: Folder, user: str) -> None:
        self._folder = folder
        self._user = user

    def stores(self, writing: bool = False) -> list[tuple[str, Store]]:
        """Each with its URL for this user. The longest comes first, since it has the most fitting credentials."""
        found = [
            (store.url.replace("{user}", self._user), store)
            for store in self._folder.settings.tes.stores
            if {"*", self._user}.intersection(store.users) and (store.write or not writing)
        ]
        return sorted(found, key=lambda pair: -len(pair[0]))

    def place(self, url: str, writing: bool = False) -> Place:
        """Touches neither the disk nor the network. A link or a redirect is checked when it is met."""
        store = self._store_of(url, writing)
        origin, parts = _split(url)
        if origin == "file://":
            return DiskPlace(Path("/", *parts), lambda path: self._resolve(path, writing))
        ca = self._file(store.ca)
        if origin.startswith("https:"):
            return HttpsPlace(url, lambda next_url: self._admit_https(next_url, writing))
        if find_spec("boto3") is None:
            raise LidcError("this agent lacks S3 support; its admin installs lidc-agent with the extra [s3]")
        from lidc_agent.tes.stores.s3 import S3Place

        # In S3 the key `data` is not under `data/`, and could be another user's. So the store's own URL is its folder.
        is_root = url == store.url.replace("{user}", self._user).rstrip("/")
        parts += [""] if is_root else []
        return S3Place(
            store, self._file(store.credentials), ca, origin.removeprefix("s3://"), "/".join(parts)
        )

    def _admit_https(self, url: str, writing: bool) -> Path | None:
        """A redirect to one of the user's buckets would otherwise lead to the host of that name."""
        if not url.startswith("https://"):
            raise Forbidden(f"its server redirects to {shown(url)}, which is not an https:// URL")
        return self._file(self._store_of(url, writing).ca)

    def _store_of(self, url: str, writing: bool) -> Store:
        origin, parts = _split(url)
        for root, store in self.stores(writing):
            root_origin, root_parts = _split(root.rstrip("/") + "/" if root != "file:///" else root)
            root_parts.pop()
            is_inside = len(parts) > len(root_parts) or not origin.startswith("https:") or not root_parts
            if origin == root_origin and parts[: len(root_parts)] == root_parts and is_inside:
                return store
        roots = ", ".join(root for root, _ in self.stores(writing)) or "none"
        raise Forbidden(
            f"{shown(url)} is in no store that {self._user} may {'write to' if writing else 'read'}, which are: "
            f"{roots}; the admin lists stores under [[tes.stores]] in lidc.toml"
        )

    def _resolve(self, path: Path, writing: bool) -> Path:
        """The path with no link in it, if that is still in one of the user's stores. Blocks."""
        real, folder = _real(path), self._folder
        roots = (
            _root_of(store, self._user) for url, store in self.stores(writing) if url.startswith("file:")
        )
        if not any(map(real.is_relative_to, roots)):
            raise Forbidden(f"{path} leads out of the stores through a link")
        http, stores = folder.settings.http, folder.settings.tes.stores
        named = (
            http.key,
            http.certificate,
            *(name for store in stores for name in (store.credentials, store.ca)),
        )
        own = (
            folder.root,
            folder.state,
            folder.lake,
            folder.work,
            folder.socket.parent,
            *map(self._file, named),
        )
        if any(real.is_relative_to(_real(private)) for private in own if private):
            raise Forbidden(f"{path} is one of the agent's own files")
        return real

    def _file(self, setting: str | None) -> Path | None:
        return self._folder.root / Path(setting).expanduser() if setting else None


def _root_of(store: Store, user: str) -> Path:
    """The admin's own links count. From `{user}` on, a user could have made them."""
    parts = _split(store.url)[1]
    fixed = next((index for index, part in enumerate(parts) if "{user}" in part), len(parts))
    return _real(Path("/", *parts[:fixed])).joinpath(
        *(part.replace("{user}", user) for part in parts[fixed:])
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
