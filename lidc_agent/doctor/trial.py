"""Checks of the backend and the apps, with a real job that reads an input, writes an output and tries the keys."""

import asyncio
import dataclasses
import secrets
from collections.abc import AsyncIterator, Sequence

from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps import placeholders
from lidc_agent.apps.definition import App
from lidc_agent.backends.endings import TELL_THE_ADMIN
from lidc_agent.backends.interface import Backend, Finding, Task, Workspace
from lidc_agent.folder.backend import isolation_in_force, make_backend
from lidc_agent.folder.catalog import Catalog
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol.offer import Offer, Param
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.log_files import read_log

PATIENCE_S = 30.0
_SIZE = Resources(1, 128)
_SCRIPT = 'cat "$1" >copy; if (: <"$2") 2>/dev/null; then : >saw-keys; fi'
_INTERPRETERS = ("sh", "bash", "python", "python3", "{python}", "perl", "Rscript", "node", "ruby")


async def backend(folder: Folder) -> AsyncIterator[Finding]:
    runs = make_backend(folder)
    await runs.open(lambda: None)
    try:
        examined = await runs.examine()
        shipped = ShippedApps(folder)
        catalog = Catalog(folder.apps, runs, shipped.read)
        await asyncio.to_thread(catalog.refresh)
        outdated = (Finding("apps", "warning", warning) for warning in shipped.warnings())
        for finding in (*examined, isolation_in_force(folder, runs), *_apps(catalog), *outdated):
            yield finding
        if not any(finding.level == "problem" for finding in examined):
            for finding in await _try(folder, runs, catalog.apps):
                yield finding
    finally:
        await runs.close()


def _apps(catalog: Catalog) -> list[Finding]:
    found = [Finding("apps", "problem", problem) for problem in catalog.problems]
    for app in filter(_runs_a_parameter, catalog.apps):
        advice = "if so, add user_code = true to it"
        found.append(Finding("apps", "warning", f"{app.offer} seems to run a parameter as code; {advice}"))
    offered = ", ".join(str(app.offer) for app in catalog.apps)
    return found or [Finding("apps", "ok", offered or "none, so this cluster only sends jobs")]


def _runs_a_parameter(app: App) -> bool:
    words = [word for word in app.command if isinstance(word, str)]
    if app.offer.user_code or not words or words[0].rpartition("/")[2] not in _INTERPRETERS:
        return False
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return any(found.name in app.offer.params for found in placeholders.find(program))


async def _try(folder: Folder, runs: Backend, apps: Sequence[App]) -> list[Finding]:
    """Run the trial job as this cluster runs an app: without an image if it can, or else in an image that has sh."""
    offer = Offer("doctor", "", b"", {"input": Param("file"), "key": Param()}, _SIZE)
    command = ("sh", "-c", _SCRIPT, "sh", "{input}", "{key}")
    models = {
        app.site.image or app.image or "": dataclasses.replace(
            app, offer=offer, command=command, stdout=None, wraps=None
        )
        for app in apps
        if app.command and not app.image_param
    }
    for image in sorted(models, key=bool) or [""]:
        if found := await _run(folder, runs, models.get(image, App(offer, command))):
            return found
    return [
        Finding(
            "trial job", "warning", "containers start, but no app's image has the sh that the trial needs"
        )
    ]


async def _run(folder: Folder, runs: Backend, app: App) -> list[Finding]:
    """Finds nothing if the image has no sh."""
    if obstacle := await asyncio.to_thread(runs.why_not, app):
        return [
            Finding(
                "trial job",
                "warning",
                f"no trial job was run, because it needs an app whose settings it can use: {obstacle}",
            )
        ]
    space = Workspace(folder.work / f"doctor-{secrets.token_hex(8)}")
    nonce = secrets.token_hex(8)
    values = {"input": ("token",), "key": (str(folder.keystore.key_path("agent").resolve()),)}
    owner = str(folder.keystore.identity("user").principal) if folder.keystore.has("user") else "doctor"
    waits = ["it did not say why"]
    try:
        folders.create(space)
        (space.inputs / "input").mkdir()
        (space.inputs / "input/token").write_text(nonce)
        await runs.launch(Task(space, app, values, _SIZE, 60, owner))
        ending = asyncio.create_task(runs.wait(space, lambda: None, waits.append))
        if not (await asyncio.wait([ending], timeout=PATIENCE_S))[0]:
            await runs.cancel(space)
            await asyncio.wait([ending], timeout=PATIENCE_S)
            ending.cancel()
            return [
                Finding(
                    "trial job", "warning", f"it did not end in {PATIENCE_S:.0f} s ({waits[-1]}); try later"
                )
            ]
        ended = ending.result()
        copy = space.work / "copy"
        if '"sh": executable file not found' in ended.reason:
            return []
        if ended.outcome != "succeeded":
            said = "".join(read_log(space, 0, 2000).decode(errors="replace").splitlines()[-1:])
            return [
                Finding("trial job", "problem", f"{ended.reason.removesuffix(TELL_THE_ADMIN)} {said}".strip())
            ]
        if not copy.exists() or copy.read_text() != nonce:
            advice = "check `claim` and `mounted_at` under [kubernetes], and `work` under [folders]"
            return [
                Finding("trial job", "problem", f"it ran, but did not share {folder.work} with us; {advice}")
            ]
        found = [Finding("trial job", "ok", "it read its input and wrote its output")]
        if (space.work / "saw-keys").exists() and runs.isolation().level == "ok":
            found.append(Finding("isolation", "problem", "the trial job could read the agent's key"))
        return found
    except OSError as error:
        return [Finding("trial job", "problem", f"cannot use {folder.work}: {error.strerror}")]
    finally:
        await asyncio.wait([asyncio.create_task(runs.forget(space))], timeout=PATIENCE_S)
        folders.remove(space)
