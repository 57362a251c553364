"""Runs an app that is a Kubernetes Service: posts the request to it as a form, and saves the reply as the result."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from lidc_agent.apps.definition import Service
from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Task
from lidc_agent.protocol.offer import FILE_TYPES
from lidc_agent.units import MIB

CONNECT_S = 10.0
ERROR_BYTES = 64 * 1024
HEADROOM_BYTES = 128 * MIB


def host_of(service: Service, namespace: str, domain: str) -> str:
    return f"{service.name}.{service.namespace or namespace}.svc.{domain}"


async def ask(task: Task, service: Service, host: str) -> Exit:
    space = task.workspace
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S)
    headers = {"Lidc-Owner": task.owner, "Lidc-Attempt": space.name}
    try:
        async with (
            asyncio.timeout(task.runtime_s) as deadline,
            aiohttp.ClientSession(timeout=timeout) as session,
            session.post(
                f"http://{host}:{service.port}{service.path}",
                data=await asyncio.to_thread(_form, task),
                headers=headers,
                allow_redirects=False,
            ) as reply,
        ):
            answer = f"the service {service.name} answered {reply.status} {reply.reason}"
            if reply.status // 100 == 2:
                await _save(reply.content, space.work / task.app.outputs[0])
                return Exit("succeeded", answer, 0)
            await asyncio.to_thread(space.log.write_bytes, await reply.content.read(ERROR_BYTES))
    except (aiohttp.ClientError, OSError) as error:
        if deadline.expired():
            return endings.out_of_time(task.runtime_s)
        return endings.for_the_admin(f"the request to the service {service.name} failed: {error}")
    its_fault = reply.status // 100 == 4 and reply.status not in (408, 429)
    return Exit("failed" if its_fault else "lost", f"{answer}; the job's log has the reply")


def _form(task: Task) -> aiohttp.MultipartWriter:
    form = aiohttp.MultipartWriter("form-data")
    for name, values in task.values.items():
        folder = task.workspace.inputs / name
        if task.app.offer.params[name].type not in FILE_TYPES:
            form.append(values[0]).set_content_disposition("form-data", name=name)
            continue
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            part = form.append_payload(_File(path))
            part.set_content_disposition("form-data", name=name, filename=str(path.relative_to(folder)))
    return form


class _File(aiohttp.AsyncIterablePayload):
    """A file that is opened only when it is sent. Its size is given, since simple servers need a Content-Length."""

    def __init__(self, path: Path) -> None:
        super().__init__(_chunks(path))
        self._size = path.stat().st_size


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, MIB):
            yield chunk


async def _save(content: aiohttp.StreamReader, path: Path) -> None:
    def write(chunk: bytes) -> None:
        if shutil.disk_usage(path.parent).free < HEADROOM_BYTES:
            raise OSError("the disk has no room for its reply")
        file.write(chunk)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        async for chunk in content.iter_chunked(MIB):
            await asyncio.to_thread(write, chunk)
