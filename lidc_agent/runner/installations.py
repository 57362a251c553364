"""What this cluster would really run for an app, as a digest that homes keep with cached results.

An app's own digest covers only its definition. The installation digest adds its [site] table and the installed
program or image. It is keyed with a secret of this agent's, so a peer cannot test guesses of what [site] holds.
"""

import hmac
import logging
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from cachetools import FIFOCache

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.host.single_flight import SingleFlight
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.policy import PolicySet
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.installations import INSTALLATION, InstallationQuery, Installed
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Credential

log = logging.getLogger(__name__)

KEPT_ANSWERS = 1024
_NOTE = "installation"


class Installations:
    def __init__(
        self,
        rpc: Rpc,
        credential: Credential,
        backend: Backend,
        policies: Callable[[], PolicySet],
        current_apps: Callable[[], Awaitable[Sequence[App]]],
    ) -> None:
        self._me = rpc.me
        self._credential = credential
        self._backend = backend
        self._policies = policies
        self._current_apps = current_apps
        self._tasks = Tasks()
        self._rounds = SingleFlight(self._look)
        self._answers: FIFOCache[object, Installed] = FIFOCache(KEPT_ANSWERS)
        rpc.serve(INSTALLATION, self._asked)

    async def close(self) -> None:
        await self._tasks.close()
        await self._rounds.close()

    async def before(self, app: App, workspace: Workspace) -> None:
        """Note what an attempt is about to run. The note is a file, so that it outlasts a restart of the agent."""
        if app.offer.cache:
            _, software = await self._rounds.ask(app.offer.digest)
            if installation := self._of(app, software):
                (workspace.root / _NOTE).write_bytes(installation)

    async def after(self, app_digest: bytes, workspace: Workspace) -> bytes | None:
        """The digest of what an attempt ran. None if that is unknown, or changed while it waited or ran."""
        try:
            noted = (workspace.root / _NOTE).read_bytes()
        except OSError:
            return None
        app, software = await self._rounds.ask(app_digest)
        if (
            app
            and software
            and self._of(app, software) == noted
            and self._backend.has_run(workspace, software)
        ):
            return noted
        return None

    def _of(self, app: App, software: str | None) -> bytes | None:
        """`software` is the backend's name for the program or image."""
        if not software:
            return None
        key = self._credential.key
        secret = key.message_key(key.public, b"", b"installation")
        covered = msgspec.json.encode((app.offer.digest, app.site, software), order="deterministic")
        return hmac.digest(secret, covered, "sha256")

    async def _look(self, digest: bytes) -> tuple[App | None, str | None]:
        try:
            for app in await self._current_apps():
                if app.offer.digest == digest and app.offer.cache:
                    return app, await self._backend.identify(app)
        except (LidcError, OSError) as error:
            log.warning("a result is not cached, since its program could not be examined: %s", error)
        return None, None

    async def _asked(self, asked: Asked[InstallationQuery]) -> Installed:
        if not self._policies()(asked.by.org).accept:
            raise LidcError(f"{self._me} takes no jobs from {asked.by.org.name}")
        # Setup lines may run for longer than we may hold a call. The caller then gets `pending`, and asks again.
        key = asked.by, asked.body
        if key not in self._answers:
            self._answers[key] = Installed(pending=True)
            self._tasks.start(self._answer(key, asked.body.app), key)
        await self._tasks.join(key, HOLD_S)
        return self._answers.get(key, Installed())

    async def _answer(self, key: object, digest: bytes) -> None:
        app, software = await self._rounds.ask(digest)
        if app is None:
            self._answers[key] = Installed()
            return
        offers = [other.offer for other in await self._current_apps()]
        named = tuple(offer.digest for offer in offers if offer.name.lower() == app.offer.name.lower())
        self._answers[key] = Installed(installation=self._of(app, software), definitions=named)
