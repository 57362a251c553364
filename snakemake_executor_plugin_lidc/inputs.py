"""Gives each file that a job needs a name in the lake. A file that many steps read is hashed and sent once."""

import asyncio
import json
import os
import tempfile
from collections.abc import Callable, Coroutine, Hashable, Mapping
from pathlib import Path
from typing import Any

from lidc_agent import AsyncClient, LidcError
from snakemake_executor_plugin_lidc import python
from snakemake_executor_plugin_lidc.ledger import Ledger, fingerprint
from snakemake_executor_plugin_lidc.model import Software, Task, ancestors, is_system_path

# A request has room for 2,000 inputs, if their names are short. Beyond this many, they go as one folder.
MAX_NAMED_INPUTS = 1000


class Inputs:
    def __init__(
        self, client: AsyncClient, ledger: Ledger, scratch: Path, note: Callable[[str], None]
    ) -> None:
        self._client, self._ledger, self._scratch, self._note = client, ledger, scratch, note
        self._sent: dict[Hashable, asyncio.Task[str]] = {}

    async def of(self, task: Task, files: Mapping[str, bytes], trusts_earlier_runs: bool) -> dict[str, str]:
        """Sources by their paths in the job. `files` are generated ones, besides those of the task's steps."""
        declared, origins = await asyncio.to_thread(self._survey, task, trusts_earlier_runs)
        sources: dict[str, str] = {}
        if len(declared) > MAX_NAMED_INPUTS:
            inside = {path for path in declared if not os.path.isabs(path) and os.path.isfile(path)}
            sources["."] = await self._upload_links({path: path for path in inside})
            declared = {path: known for path, known in declared.items() if path not in inside}
        names = await asyncio.gather(
            *(self._name(path, is_declared, origins.get(path)) for path, is_declared in declared.items())
        )
        sources |= zip(declared, names, strict=True)
        generated = {path: content for step in task.steps for path, content in step.generated.items()}
        # A job can write outside its working folder only beside an input.
        outside = (path for step in task.steps for path in (*step.outputs, *step.logs) if os.path.isabs(path))
        generated |= {os.path.join(os.path.dirname(path), ".lidc"): b"" for path in outside}
        for path, content in (generated | dict(files)).items():
            sources[path] = await self._upload_content(content)
        if any(step.needs_library for step in task.steps):
            sources[python.LIBRARY] = await self._once("library", self._upload_library)
        return sources

    async def environment(self, software: Software, has_gpu: bool) -> str | None:
        if not (software.conda_file or software.python):
            return None
        return await self._once((software, has_gpu), lambda: self._put_environment(software, has_gpu))

    def cancel_uploads(self) -> list[asyncio.Task[str]]:
        return [sending for sending in self._sent.values() if sending.cancel()]

    def _survey(self, task: Task, trusts_earlier_runs: bool) -> tuple[dict[str, bool], dict[str, str]]:
        """Whether each path is a declared input, and the lake's names for those that a job made."""
        paths = {path: False for step in task.steps for path in step.undeclared}
        made: set[str] = set()
        for layer in task.layers:
            made.update(path for step in layer for path in step.outputs if path not in step.inputs)
            paths |= {path: True for step in layer for path in step.inputs if path not in made}
        origins = {path: origin for path in paths if (origin := self._ledger.origin_of(path))}
        left_out = made | task.appended
        for side_file in {path for origin in origins.values() for path in origin.side_files} - left_out:
            if origin := self._ledger.origin_of(side_file):
                origins[side_file], paths[side_file] = origin, True
            elif os.path.exists(side_file):  # It has been changed here.
                paths.setdefault(side_file, False)
        for path in filter(is_system_path, paths):
            raise LidcError(
                f"a job sees the cluster's own {path}. Link to yours from the working folder, and name the link"
            )
        outermost = {path: known for path, known in paths.items() if paths.keys().isdisjoint(ancestors(path))}
        return outermost, {
            path: origin.name
            for path, origin in origins.items()
            if trusts_earlier_runs or self._ledger.is_of_this_run(path)
        }

    async def _name(self, path: str, is_declared: bool, origin: str | None) -> str:
        if origin:
            return origin
        mark = await asyncio.to_thread(fingerprint, path)
        upload = self._client.upload if is_declared else self._upload_undeclared
        return await self._once((path, mark), lambda: upload(os.path.abspath(path)))

    async def _upload_undeclared(self, path: str) -> str:
        """A file goes in a folder, since lidc looks for secrets only in folders."""
        shown, base = os.path.relpath(path), os.path.basename(path)
        try:
            is_folder = os.path.isdir(path)
            name = await (self._client.upload(path) if is_folder else self._upload_links({base: path}))
        except LidcError as error:
            raise LidcError(
                f"it names {shown}, which is not among its inputs, and was not sent. If it reads that, add it to "
                f"`input:`; if not, add `resources: lidc_exclude={shown!r}`. The reason: {error}"
            ) from None
        self._note(f"lidc: sent {shown}, which a step seems to read and does not declare")
        return name if is_folder else f"{name}/{base}"

    async def _upload_links(self, targets: Mapping[str, str]) -> str:
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            folder = Path(parent, "files")
            for path, target in targets.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).symlink_to(os.path.abspath(target))
            return await self._client.upload(folder)

    async def _upload_content(self, content: bytes) -> str:
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            (path := Path(parent, "step")).write_bytes(content)
            return await self._client.upload(path)

    async def _upload_library(self) -> str:
        path = self._scratch / os.path.basename(python.LIBRARY)
        await asyncio.to_thread(python.write_library, path)
        return await self._client.upload(path)

    async def _put_environment(self, software: Software, has_gpu: bool) -> str:
        shown = [os.path.relpath(software.conda_file)] if software.conda_file else []
        self._note(f"lidc: preparing {' '.join([*shown, software.python or '', *sorted(software.pip)])}")
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            sources = [software.conda_file] if software.conda_file else []
            if software.python:
                dependencies = [software.python, *([{"pip": sorted(software.pip)}] if software.pip else [])]
                (path := Path(parent, "python.yaml")).write_text(json.dumps({"dependencies": dependencies}))
                sources.append(str(path))
            try:
                return await self._client.put_conda(sources, gpu=has_gpu)
            except LidcError as error:
                if software.conda_file:
                    raise
                raise LidcError(
                    f"{error}\nThe step needs a Python like yours. Give its rule a `conda:` file and run with "
                    "--sdm conda, or add `localrule: True`"
                ) from None

    async def _once(self, key: Hashable, send: Callable[[], Coroutine[Any, Any, str]]) -> str:
        """A failure is not remembered, so that a step which Snakemake retries gets another try."""
        if key not in self._sent:
            self._sent[key] = asyncio.create_task(send())
        try:
            return await asyncio.shield(self._sent[key])
        except LidcError:
            self._sent.pop(key, None)
            raise
