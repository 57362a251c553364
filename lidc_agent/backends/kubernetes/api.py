"""Requests to the API server, through the `kubernetes` client's credentials and transport.

Answers are read straight into the few fields that we use: the client's own models cost milliseconds a pod.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import aiohttp
import msgspec
from kubernetes.aio import client, config
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, stop_never

from lidc_agent.backends.kubernetes.objects import Status
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.errors import LidcError
from lidc_agent.host.retry import retrying

T = TypeVar("T")
TIMEOUT_S = 20.0
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
LONGEST_PAUSE_S = 5.0


class ApiError(LidcError):
    """`code` is the HTTP status, or 0 if no answer came."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message[:1000])
        self.code = code

    @property
    def passing(self) -> bool:
        return self.code in (0, 401, 408, 429) or self.code >= 500


def is_transient(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.passing


def retrying_if(
    is_worth_retrying: Callable[[BaseException], bool], tries: int | None = None, first_pause_s: float = 0.2
) -> AsyncRetrying:
    """Repeat a request to the API server: up to `tries` times, or by default for ever."""
    return retrying(Random(), Exception, first_pause_s=first_pause_s, longest_pause_s=LONGEST_PAUSE_S).copy(
        retry=retry_if_exception(is_worth_retrying), stop=stop_after_attempt(tries) if tries else stop_never
    )


def _in_cluster(options: KubernetesOptions) -> bool:
    named = options.kubeconfig or options.context or os.environ.get("KUBECONFIG")
    return not named and "KUBERNETES_SERVICE_HOST" in os.environ


def _kubeconfig(options: KubernetesOptions) -> str:
    return os.path.expanduser(options.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")


def _has_kubeconfig(options: KubernetesOptions) -> bool:
    return any(map(os.path.exists, _kubeconfig(options).split(os.pathsep)))


def namespace_of(options: KubernetesOptions) -> str:
    """Our namespace, chosen as kubectl would choose it."""
    if options.namespace:
        return options.namespace
    with suppress(Exception):  # The first request says what is wrong with the credentials.
        if _in_cluster(options):
            return _OWN_NAMESPACE.read_text().strip()
        if not _has_kubeconfig(options):
            return "default"
        contexts, current = config.list_kube_config_contexts(_kubeconfig(options))  # type: ignore[no-untyped-call]
        chosen = next((context for context in contexts if context["name"] == options.context), current)
        return str(chosen["context"]["namespace"])
    return "default"


class Api:
    def __init__(self, options: KubernetesOptions) -> None:
        self._options = options
        self._client: Any = None
        self._retired: list[Any] = []
        self._loading = asyncio.Lock()
        self._stale = True
        self.namespace = namespace_of(options)

    def path(self, kind: str, name: str = "") -> str:
        """The URL path of an object in our namespace, or of all objects of that kind."""
        group = "/apis/batch/v1" if kind == "jobs" else "/api/v1"
        return f"{group}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    async def close(self) -> None:
        for each in filter(None, (self._client, *self._retired)):
            await each.close()

    async def call(
        self, method: str, path: str, reply: type[T], body: object = None, **query: str | int
    ) -> T:
        async with self.stream(method, path, query, TIMEOUT_S, body) as response:
            return decode(await response.read(), reply)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, query: Mapping[str, str | int], silence_s: float, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Any failure, also while the answer is read, is an ApiError."""
        try:
            async with await self._send(method, path, query, silence_s, body) as response:
                if response.status >= 300:
                    text = await response.read()
                    with suppress(ApiError):
                        text = decode(text, Status).message.encode()
                    raise ApiError(response.status, text.decode(errors="replace") or str(response.reason))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"the Kubernetes API does not answer: {str(error) or 'it timed out'}") from None

    async def _send(
        self, method: str, path: str, query: Mapping[str, str | int], silence_s: float, body: object
    ) -> aiohttp.ClientResponse:
        timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=silence_s)
        headers = {
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"
        }
        for last_try in (False, True):
            api = await self._loaded()
            request = await api.param_serialize(
                method, path, None, list(query.items()), dict(headers), body, auth_settings=["BearerToken"]
            )
            response: aiohttp.ClientResponse = (
                await api.call_api(*request, _request_timeout=timeout)
            ).response
            if response.status != 401 or last_try:
                break
            response.release()
            self._stale = True  # The token or certificate may have been rotated.
        return response

    async def _loaded(self) -> Any:
        async with self._loading:
            if self._stale:
                fresh = await self._configuration()
                if self._client and _transport(fresh) == _transport(self._client.configuration):
                    self._client.configuration = fresh
                else:
                    self._retired += filter(None, [self._client])  # Logs may still be streaming through it.
                    self._client = await asyncio.to_thread(client.ApiClient, fresh)
                self._stale = False
            return self._client

    async def _configuration(self) -> Any:
        options, loader = self._options, config  # type: KubernetesOptions, Any
        fresh = client.Configuration()
        fresh.connection_pool_maxsize = 0  # Each running pod's log holds a connection.
        fresh.disable_strict_ssl_verification = True  # Many clusters' own authorities lack a key identifier.
        try:
            if _in_cluster(options):
                loader.load_incluster_config(fresh)
            elif not _has_kubeconfig(options):
                raise loader.ConfigException("there is no such file")
            else:
                await loader.load_kube_config(
                    _kubeconfig(options), options.context, fresh, persist_config=False
                )
        except Exception as error:
            # Only the client's own messages are shown: a parser's would quote the file, which holds a token.
            cause = str(error)[:200] if isinstance(error, loader.ConfigException) else "it cannot be read"
            where = "the pod's service account" if _in_cluster(options) else _kubeconfig(options)
            raise ApiError(
                0, f"no credentials for Kubernetes in {where}: {cause}; set `kubeconfig` under [kubernetes]"
            ) from None
        return fresh


def _transport(configuration: Any) -> list[bytes | None]:
    files = configuration.cert_file, configuration.ssl_ca_cert
    return [str(name).encode() + b"%d" % os.stat(name).st_mtime_ns if name else None for name in files]


def decode(body: bytes, model: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=model)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the Kubernetes API gave an answer that cannot be read: {error}") from None
