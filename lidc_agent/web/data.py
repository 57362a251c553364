"""Routes for datasets: read one or a range of it, put a file, remove one."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace

from lidc_agent.client import datasets
from lidc_agent.client.dataset import Dataset as StoredDataset
from lidc_agent.client.dataset import dataset_of
from lidc_agent.client.session import Session
from lidc_agent.lake.partial import Pull, from_any, read_from, reporting_damage
from lidc_agent.lake.space import check_disk
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import CHUNK_BYTES, DataName, Entry, Listing, Manifest
from lidc_agent.protocol.identity import Chain
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_size
from lidc_agent.web import models
from lidc_agent.web.callers import Callers
from lidc_agent.web.refusals import Refusal, json_response, refused_as
from lidc_agent.web.routes import Asked, Route, next_piece, send_piece

MAX_UPLOAD_BYTES = 16 * 2**30
# This many chunks are fetched and checked before any is sent on, so a slow reader holds no transfer open.
CHUNKS_AT_ONCE = 4
_DATA = "/ndn/k8s/data/{org}/{path}"


class DataRoutes:
    def __init__(self, callers: Callers, lake_folder: Path) -> None:
        self._callers = callers
        self._incoming = lake_folder / "incoming"
        self._promised_bytes = 0
        self.routes = [
            Route(
                "GET",
                _DATA,
                "get_data",
                "A file's bytes, or a folder's list of files.",
                self._get,
                models.Dataset,
                refusals={
                    416: "The range is malformed, or lies outside the file.",
                    502: "No holder has a sound copy.",
                },
                headers={
                    "Range": "One range: `bytes=FIRST-LAST`.",
                    "If-Range": "The ETag of an earlier answer.",
                },
                stream="application/octet-stream",
            ),
            Route(
                "PUT",
                _DATA,
                "put_data",
                "Store the body as a private dataset, or as a new version of one.",
                self._put,
                models.Dataset,
                body="bytes",
                status=201,
                refusals={
                    411: "Content-Length is missing.",
                    413: "The file is too large.",
                    422: "The name is not yours, or a quota is used up.",
                    507: "The disk is full.",
                },
            ),
            Route(
                "PATCH",
                _DATA,
                "share_data",
                "Say who may read a dataset and where it may go, or pin it.",
                self._share,
                None,
                body=models.Sharing,
                status=204,
                refusals={422: "It is not yours, or a reader is not known."},
            ),
            Route(
                "GET",
                "/v1/datasets",
                "datasets",
                "Your datasets.",
                self._list,
                list[StoredDataset],
                models.Prefix,
            ),
            Route(
                "DELETE",
                _DATA,
                "remove_data",
                "Remove a dataset.",
                self._remove,
                None,
                status=204,
                refusals={409: "It cannot be removed now."},
            ),
        ]

    def delete_leftovers(self) -> None:
        """Delete the uploads that a crash left behind. Blocks."""
        shutil.rmtree(self._incoming, ignore_errors=True)

    async def _get(self, asked: Asked) -> web.StreamResponse:
        session, request = asked.caller.session, asked.request
        with refused_as(404):
            right, located = await datasets.locate(session, _name(request))
        with refused_as(502):
            listing, pull, report = await from_any(
                located.holders, partial(_open, session, right.manifest, located.read)
            )
        manifest = right.manifest
        if manifest.folder:
            return json_response(_dataset(manifest, listing))
        tag = f'"{manifest.digest.hex()}"'
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(manifest.name.base, safe='')}",
            "Content-Location": str(manifest.name),
            "Accept-Ranges": "bytes",
            "ETag": tag,
        }
        span = _range(request, manifest.size_bytes) if request.headers.get("If-Range", tag) == tag else None
        if span:
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{manifest.size_bytes}"
        response = web.StreamResponse(status=206 if span else 200, headers=headers)
        span = span or range(manifest.size_bytes)
        response.content_length = len(span)
        if request.method != "HEAD":
            with refused_as(502):
                async with reporting_damage(report):
                    async for piece in _checked(listing.entries[0], pull, span):
                        await send_piece(self._callers, request, response, piece)
        return response

    async def _put(self, asked: Asked) -> models.Dataset:
        session, request, size = asked.caller.session, asked.request, asked.request.content_length
        (name := _name(request)).check_fit_for(session.me.principal)
        if size is None and request.body_exists:
            raise Refusal(411, "send the file with a Content-Length, and not in chunks")
        if (size := size or 0) > MAX_UPLOAD_BYTES:
            raise Refusal(413, f"a file may have {format_size(MAX_UPLOAD_BYTES)} here; use `lidc data put`")
        if (
            request.headers.get("Content-Encoding", "identity") != "identity"
            or "Content-Range" in request.headers
        ):
            raise Refusal(400, "send the whole file as it is, with no Content-Encoding or Content-Range")
        # It is on the disk twice for a moment: as it came, and in the lake.
        check_disk(self._incoming.parent, 2 * (self._promised_bytes + size), "the lake's disk")
        self._promised_bytes += size
        try:
            self._incoming.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._incoming) as file:
                while piece := await next_piece(request):
                    await asyncio.to_thread(file.write, piece)
                await asyncio.to_thread(file.flush)
                self._callers.bearer(request)
                manifest = await datasets.put(session, Path(file.name), name)
        except OSError as error:
            raise Refusal(507, f"the file cannot be written to the lake's disk: {error.strerror}") from None
        finally:
            self._promised_bytes -= size
        return models.Dataset(str(manifest.name), manifest.size_bytes, [])

    async def _share(self, asked: Asked) -> web.Response:
        session, name, given = asked.caller.session, _name(asked.request), asked.body
        with refused_as(404):
            await datasets.locate(session, name)
        change = lake.Change(
            str(name), given.add, given.remove, given.public or None, given.private, given.require
        )
        if change != lake.Change(str(name)):
            await session.call(lake.SHARE, change)
        if given.pinned is not None:
            await datasets.pin(session, name, given.pinned)
        return web.Response(status=204)

    async def _list(self, asked: Asked) -> list[StoredDataset]:
        return list(map(dataset_of, await datasets.listed(asked.caller.session, asked.query.prefix)))

    async def _remove(self, asked: Asked) -> web.Response:
        session = asked.caller.session
        name = _name(asked.request)
        with refused_as(404):
            await datasets.locate(session, name)
        with refused_as(409):
            await session.call(lake.REMOVE, lake.Named(str(name)))
        return web.Response(status=204)


def _name(request: web.Request) -> DataName:
    if not DataName.is_reference(path := request.rel_url.raw_path):
        raise Refusal(400, "write /ndn/k8s/data/ as it is, with no percent-encoding")
    return DataName.parse(path)


def _dataset(manifest: Manifest, listing: Listing) -> models.Dataset:
    files = [models.File(entry.path, entry.size_bytes) for entry in listing.entries]
    return models.Dataset(str(manifest.name), manifest.size_bytes, files)


async def _open(
    session: Session, manifest: Manifest, read: lake.Read, certs: Chain
) -> tuple[Listing, Pull, Callable[[], Awaitable[object]]]:
    """Open a dataset at one holder. The third result reports a chunk that failed its hash to that holder."""
    holder = session.agent_with(certs)
    ask = partial(session.call_holder, holder, lake.USER_READ, read)
    listing, pull = await read_from(manifest, holder.principal, ask, session.transfers.fetch)
    return listing, pull, partial(session.call_holder, holder, lake.USER_READ, replace(read, suspect=True))


def _range(request: web.Request, size: int) -> range | None:
    """Return None for the whole file, which HTTP allows as the answer to several ranges or another unit."""
    header = request.headers.get("Range", "")
    if not header.lower().startswith("bytes=") or "," in header:
        return None
    with suppress(ValueError):
        # aiohttp reads a request for the last 0 bytes as one for all of them.
        if header.rstrip("0").lower() != "bytes=-" and (span := range(size)[request.http_range]):
            return span
    raise Refusal(
        416,
        f"the Range {header[:60]!r} has none of the file's {size:,} bytes; write bytes=FIRST-LAST, bytes=FIRST- "
        "or bytes=-COUNT",
        {"Content-Range": f"bytes */{size}"},
    )


async def _checked(entry: Entry, pull: Pull, span: range) -> AsyncIterator[bytes]:
    """Yield the bytes in `span`. The holder may be another org's, so whole chunks are checked against signed hashes."""
    end = min(entry.size_bytes, -(-span.stop // CHUNK_BYTES) * CHUNK_BYTES)
    for start in range(span.start - span.start % CHUNK_BYTES, end, CHUNKS_AT_ONCE * CHUNK_BYTES):
        size = min(CHUNKS_AT_ONCE * CHUNK_BYTES, end - start)
        async with aclosing(pull([(start, size)])) as pieces:
            content = b"".join([piece async for piece in pieces])
        hashes = entry.chunks[start // CHUNK_BYTES * 32 :][: -(-size // CHUNK_BYTES) * 32]
        if await asyncio.to_thread(_hashes, content) != hashes:
            raise Untrusted("the file does not match its hash, so it has changed or is damaged")
        yield content[max(0, span.start - start) : span.stop - start]


def _hashes(content: bytes) -> bytes:
    view = memoryview(content)
    return b"".join(
        sha256(view[at : at + CHUNK_BYTES]).digest() for at in range(0, len(content), CHUNK_BYTES)
    )
