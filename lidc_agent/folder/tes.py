"""The [tes] table of lidc.toml. docs/tes.md explains it."""

import re
from typing import Annotated

from msgspec import Meta

from lidc_agent.backends.options import Table
from lidc_agent.tomlfile import TomlFile

_SERVER = r"(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9_.-]+)(:[0-9]{1,5})?"
_URL = re.compile(rf"file:///[^?#]*|(s3://[A-Za-z0-9_.-]+|https://{_SERVER})(/[^?#]*)?")


class Store(Table, frozen=True):
    """A place whose files the agent may read, or write too, for these users' tasks."""

    # `{user}` in its path stands for each user's name.
    url: str
    # Names, or "*" for every user of our org.
    users: Annotated[tuple[str, ...], Meta(min_length=1)]
    write: bool = False
    # For S3. Without `credentials`, a file in the format of ~/.aws/credentials, requests are not signed.
    endpoint: str | None = None
    region: str | None = None
    credentials: str | None = None
    # A PEM file of the authorities to trust, in place of the system's.
    ca: str | None = None


class TesOptions(Table, frozen=True):
    stores: tuple[Store, ...] = ()


def check_tes(options: TesOptions, file: TomlFile) -> None:
    for index, store in enumerate(options.stores):
        key = "tes", "stores", index
        if not _URL.fullmatch(store.url) or {".", ".."} & set(store.url.split("/")):
            raise file.error("write file:///FOLDER, s3://BUCKET/PREFIX or https://HOST/PATH", *key, "url")
        if re.search("[{}]", store.url.replace("{user}", "")):
            raise file.error("only {user} can stand in braces", *key, "url")
        for name in store.users:
            if "@" in name:
                raise file.error("give a user's name without its org", *key, "users")
        for name in ("endpoint", "region", "credentials"):
            if getattr(store, name) is not None and not store.url.startswith("s3:"):
                raise file.error("this goes only with an s3:// store", *key, name)
        if store.endpoint is not None and not re.fullmatch(rf"https?://{_SERVER}/?", store.endpoint):
            raise file.error("write https://HOST or https://HOST:PORT", *key, "endpoint")
