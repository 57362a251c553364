"""Stores on a web server: GET reads a file, and PUT writes one. Each redirect is checked like the first URL."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.tes.stores.interface import TIMEOUT_S, Fetched, Stop, hashed_file, save

MAX_REDIRECTS = 10
# The other redirects would turn a PUT into a GET.
_FOLLOWED = {"GET": (301, 302, 303, 307, 308), "PUT": (307, 308)}
_DONE = {"GET": (200,), "PUT": (200, 201, 204)}


class HttpsPlace:
    def __init__(self, url: str, admit: Callable[[str], Path | None]) -> None:
        """`admit` raises for a URL that the user may not use, and returns the authorities to trust for any other."""
        self._url = url
        self._admit = admit

    def fetch(self, scratch: Path, stop: Stop) -> Fetched:
        with self._request(None, stop) as response:
            expected = response.length
            size_bytes = save(response, scratch, stop)
        if expected not in (None, size_bytes):
            raise Unreachable("the download broke off")
        return hashed_file(scratch, stop)

    def write(self, source: Path, stop: Stop) -> None:
        with self._request(source, stop):
            pass

    def make_folder(self) -> None:
        """HTTP has no folders."""

    @contextmanager
    def _request(self, body: Path | None, stop: Stop) -> Iterator[HTTPResponse]:
        url, method = self._url, "PUT" if body else "GET"
        for _ in range(MAX_REDIRECTS):
            context, parts = ssl.create_default_context(cafile=self._admit(url)), urlsplit(url)
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            with (
                _failures(),
                closing(HTTPSConnection(parts.netloc, timeout=TIMEOUT_S, context=context)) as server,
            ):
                try:
                    server.connect()
                except ssl.SSLCertVerificationError as error:
                    raise LidcError(
                        f"the server's certificate is not trusted: {error.verify_message}"
                    ) from None
                except OSError as error:
                    raise Unreachable(f"its server cannot be reached: {error.strerror or error}") from None
                if body:
                    with body.open("rb") as file:
                        size = {"Content-Length": str(body.stat().st_size)}
                        server.request(method, target, stop.pieces(file), size)
                else:
                    server.request(method, target)
                response = server.getresponse()
                if response.status in _DONE[method]:
                    yield response
                    return
                if response.status not in _FOLLOWED[method] or "Location" not in response.headers:
                    may_pass = response.status >= 500 or response.status in (408, 429)
                    raise (Unreachable if may_pass else LidcError)(f"its server answers {response.status}")
                url = urljoin(url, response.headers["Location"])
        raise LidcError(f"its server redirects over {MAX_REDIRECTS} times")


@contextmanager
def _failures() -> Iterator[None]:
    """The library's own words may quote the URL, whose query may be a secret."""
    try:
        yield
    except (HTTPException, ConnectionError, TimeoutError, ssl.SSLError, ValueError) as error:
        raise Unreachable(f"the connection to its server failed ({type(error).__name__})") from None
