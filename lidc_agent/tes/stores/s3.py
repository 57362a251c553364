"""Stores in S3. Only the store's own credentials are used, never the machine's, and no redirect leads elsewhere."""

import configparser
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.folder.tes import Store
from lidc_agent.lake import files
from lidc_agent.protocol.data import MAX_FILES, path_problem
from lidc_agent.tes.stores.interface import TIMEOUT_S, Fetched, Stop, hashed_file, save

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_Keys = tuple[str, str, str | None]


class S3Place:
    def __init__(
        self, store: Store, credentials: Path | None, ca: Path | None, bucket: str, key: str
    ) -> None:
        self._store = store
        self._credentials = credentials
        self._ca = ca
        self._bucket = bucket
        self._key = key
        self._prefix = f"{key.rstrip('/')}/" if key else ""

    def fetch(self, scratch: Path, stop: Stop) -> Fetched:
        """The object with this key, or else all those below it. Some servers give an empty object for a folder."""
        shutil.rmtree(scratch, ignore_errors=True)  # An earlier try may have left a part.
        with self._client() as client:
            size_bytes = None
            if self._key and not self._key.endswith("/"):
                with suppress(client.exceptions.NoSuchKey):
                    size_bytes = self._download(client, self._key, scratch, stop)
            if not size_bytes and (names := self._names_below(client, stop)):
                if size_bytes == 0:
                    scratch.unlink()
                return self._fetch_folder(client, names, scratch, stop)
            if size_bytes is None:
                raise LidcError("there is no such object")
            return hashed_file(scratch, stop)

    def write(self, source: Path, stop: Stop) -> None:
        if self._key == self._prefix:
            raise LidcError("that URL names a folder")
        with self._client() as client:
            client.upload_file(
                str(source),
                self._bucket,
                self._key,
                Callback=lambda _: stop.check(),
                Config=TransferConfig(max_concurrency=4, preferred_transfer_client="classic"),
            )

    def make_folder(self) -> None:
        with self._client() as client:
            client.put_object(Bucket=self._bucket, Key=self._prefix, Body=b"")

    def _names_below(self, client: "S3Client", stop: Stop) -> list[str]:
        prefix = self._prefix
        names: list[str] = []
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix):
            stop.check()
            names += (one["Key"].removeprefix(prefix) for one in page.get("Contents", ()))
            if len(names) > MAX_FILES:
                raise LidcError(f"it has over {MAX_FILES:,} objects")
        return names

    def _fetch_folder(self, client: "S3Client", names: list[str], scratch: Path, stop: Stop) -> Fetched:
        for name in filter(None, names):
            if problem := path_problem(name.removesuffix("/")):
                raise LidcError(f"its object {name[:200]!r} cannot be a file: {problem}")
        paths = [name for name in names if name and not name.endswith("/")]
        scratch.mkdir(parents=True, exist_ok=True)
        for path in paths:
            self._download(client, self._prefix + path, scratch / path, stop)
        marked = (name[:-1] for name in names if name.endswith("/"))
        empty = [path for path in marked if not (scratch / path).exists()]
        return Fetched(scratch, stop.run(files.list_files(paths, files.following(scratch), empty)))

    def _download(self, client: "S3Client", key: str, target: Path, stop: Stop) -> int:
        with closing(client.get_object(Bucket=self._bucket, Key=key)["Body"]) as body:
            return save(body, target, stop)

    @contextmanager
    def _client(self) -> Iterator["S3Client"]:
        """A server's own words may name the access key, so only its code is passed on."""
        keys = _read_keys(self._credentials) if self._credentials else None
        try:
            yield _client_for(self._store.endpoint, self._store.region, keys, self._ca)
        except (ClientError, Boto3Error) as error:
            cause = error if isinstance(error, ClientError) else error.__context__
            answer = cause.response if isinstance(cause, ClientError) else None
            status = answer["ResponseMetadata"]["HTTPStatusCode"] if answer else 500
            code = answer["Error"].get("Code", "")[:50] if answer else ""
            raise (Unreachable if status >= 500 else LidcError)(
                f"its server answers {status} {code}"
            ) from None
        except ParamValidationError:
            raise LidcError("that is not the name of an object") from None
        except BotoCoreError as error:
            raise Unreachable(f"the connection to its server failed ({type(error).__name__})") from None


def _read_keys(path: Path) -> _Keys:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(path.read_text())
        found = parser["default"]
        return found["aws_access_key_id"], found["aws_secret_access_key"], found.get("aws_session_token")
    except (OSError, configparser.Error, KeyError, UnicodeError):
        raise LidcError(
            "the store's `credentials` cannot be read, or lack aws_access_key_id and aws_secret_access_key under "
            "[default]; tell the cluster's admin"
        ) from None


@lru_cache(maxsize=32)
def _client_for(endpoint: str | None, region: str | None, keys: _Keys | None, ca: Path | None) -> "S3Client":
    config = Config(
        signature_version="s3v4" if keys else UNSIGNED,
        connect_timeout=TIMEOUT_S,
        read_timeout=TIMEOUT_S,
        retries={"total_max_attempts": 1},
        proxies={},
        # Otherwise the machine's own AWS settings could name another server, or ask its metadata service.
        ignore_configured_endpoint_urls=True,  # type: ignore[call-arg]
        defaults_mode="legacy",  # type: ignore[arg-type]
        # Not every S3 server knows the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    key_id, secret, token = keys or ("unsigned", "unsigned", None)
    session = boto3.Session(key_id, secret, token, region or "us-east-1")
    return session.client("s3", endpoint_url=endpoint, verify=str(ca) if ca else None, config=config)
