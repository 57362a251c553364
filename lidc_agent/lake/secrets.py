"""Recognizes the files in which well-known programs keep passwords, tokens and private keys."""

import os
import re
from contextlib import suppress

_CREDENTIALS = r"""
    \.(netrc|pgpass|git-credentials|npmrc|pypirc|s3cfg|boto|my\.cnf|htpasswd|vault-token|passwd-s3fs|synapseConfig|cdsapirc)
    | _netrc | rclone\.conf | kaggle\.json | x509up_u[0-9]+ | krb5cc_[0-9]+ | [^/]*\.(keytab|ngc)
    | \.(aws|azure|globus|irods|gnupg)/.* | \.config/(gcloud|gh|rclone)/.*
    | \.?(credentials|secrets?)\.(json|ya?ml|toml|ini) | client_secret[^/]*\.json
    | \.kube/config | \.docker/config\.json | \.?huggingface/token | \.nextflow/(scm|secrets/.*)
"""
_VARIABLES = r"""
    \.env([._~-](?!(example|sample|template|dist)\Z)[^/]*)? | [^/]+\.env | \.(envrc|Renviron|flaskenv)
"""
_BY_PATH = {
    "environment variables": _VARIABLES,
    "an SSH file": r"\.ssh/.* | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | [^/]*\.ppk",
    "a lidc key": r"keys/(root|issuer|agent|user)\.key",
    "a key store": r"[^/]*\.(p12|pfx|jks)",
    "credentials": _CREDENTIALS,
    "a shell's history": r"\.(bash|zsh)_history",
}
_PATHS = {
    kind: re.compile(rf"/(?:{pattern})\Z", re.VERBOSE | re.DOTALL) for kind, pattern in _BY_PATH.items()
}
_ANY_PATH = re.compile("|".join(pattern.pattern for pattern in _PATHS.values()), re.VERBOSE | re.DOTALL)
# What editors and people add to the name of a copy.
_BACKUP_SUFFIX = re.compile(r"(~|\.(bak|old|orig|save|swp))\Z")

# The header must be followed by the key itself, since a program's source may have the header alone.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+(Proc-Type:|Version:|[A-Za-z0-9+/]{40})"
)
_URL_WITH_SECRET = re.compile(rb"https?://([^/\s:@]*:[^/\s@]+|[^/\s:@]{20,})@")
# A backup is a tar file whose first member has this name.
_BACKUP_START = b"lidc-backup\0"
# Larger files are data, and only their start is read.
_KEY_FILE_BYTES = 16 * 2**10


def secret_kind(path: str, size_bytes: int) -> str | None:
    """What kind of secret the file at this absolute path seems to hold, if any. Blocks."""
    if not size_bytes:
        return None
    if _ANY_PATH.search(name := _BACKUP_SUFFIX.sub("", path)):
        return next(kind for kind, pattern in _PATHS.items() if pattern.search(name))
    start = _read_start(path, size_bytes if size_bytes <= _KEY_FILE_BYTES else len(_BACKUP_START))
    if start.startswith(_BACKUP_START):
        return "a lidc backup, with its keys"
    if _PRIVATE_KEY.search(start):
        return "a private key"
    if path.endswith("/.git/config") and _URL_WITH_SECRET.search(start):
        return "a remote's password or token"
    return None


def _read_start(path: str, size_bytes: int) -> bytes:
    # A file that cannot be read is refused when it is hashed, with the cause.
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        return file.read(size_bytes) or b""
    return b""
