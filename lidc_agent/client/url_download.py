"""Downloads a URL for `data put`. The client does this because an agent may contact only its peers."""

import hashlib
import re
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from lidc_agent.client.progress import Bar
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.lake.steps import SLICE_BYTES, Steps

# Sequence archives publish MD5 sums.
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}
TIMEOUT_S = 60


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]*://", text))


def download(url: str, checksum: str | None, target: Path, bar: Bar) -> Steps[None]:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"that is not a URL: {error}") from None
    shown = f"{parts.scheme}://{parts.hostname}{parts.path}"  # The rest may hold a secret.
    if parts.scheme not in ("http", "https", "ftp"):
        raise UsageError(f"{shown} is not an http, https or ftp URL; download it first")
    if parts.username and parts.scheme != "ftp":
        raise UsageError(f"{shown} needs a login; download it first")
    algorithm, expected = _read_checksum(checksum)
    digest, size = hashlib.new(algorithm, usedforsecurity=False), 0
    try:
        with urlopen(url, timeout=TIMEOUT_S) as response, open(target, "wb") as file:
            length = response.headers.get("Content-Length", "")
            bar.total = int(length) if length.isdecimal() else 0
            while chunk := response.read1(2**20):
                digest.update(chunk)
                size += file.write(chunk)
                bar.done = size
                yield SLICE_BYTES  # A slow server must not keep Ctrl-C waiting.
    except HTTPError as error:
        raise LidcError(f"cannot download {shown}: the server says {error.code} {error.reason}") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = (
            getattr(error, "reason", error)
            if isinstance(error, OSError)
            else "the URL or the answer is malformed"
        )
        raise LidcError(f"cannot download {shown}: {cause}") from None
    if size < bar.total:
        raise LidcError(f"the download of {shown} broke off; nothing was stored")
    if digest.hexdigest() != expected:
        raise LidcError(
            f"{shown} has the {algorithm} checksum {digest.hexdigest()}, not {expected}; nothing was stored"
        )


def _read_checksum(text: str | None) -> tuple[str, str]:
    if text is None:
        raise UsageError("a URL needs --checksum, such as sha256:HEX or md5:HEX, as its publisher gives it")
    label, _, digits = map(str.strip, text.lower().replace("=", ":").rpartition(":"))
    algorithm = _ALGORITHMS.get(len(digits))
    if not (algorithm and re.fullmatch("[0-9a-f]+", digits) and label.replace("-", "") in ("", algorithm)):
        raise UsageError(
            f"{text[:150]!r} is not a checksum; write md5, sha1, sha256 or sha512, a colon, and its hex digits"
        )
    return algorithm, digits
