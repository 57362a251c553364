"""Real stores on loopback: a web server with TLS, and SeaweedFS."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.lab.namespaces import TIED, sh
from tests.processes import eventually
from tests.requirements import missing

TOOLS = Path(__file__).parents[2] / ".tools/tes"


def need_tool(name):
    path = TOOLS / "bin" / name
    return path if path.exists() else missing(f"{name}, from conda-forge, in {TOOLS}")


class WebStore(ThreadingHTTPServer):
    """Serves `files` by path. A text in their place is a redirect. Requests wait while their method is in `held`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ca, key = folder / "web.pem", folder / "web.key"
        words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=store"
        sh(*words.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", self.ca, "-keyout", key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.ca, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.files, self.asked, self.held = {}, [], set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """A client that was killed has gone."""

    def __exit__(self, *error):
        self.held.clear()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.asked.append((self.command, path))
        if self.command in store.held:
            eventually(lambda: self.command not in store.held, 200)
            return
        found = store.files.get(path)
        if isinstance(found, str):
            self._answer(307, Location=found)
        elif self.command == "PUT":
            store.files[path] = body
            self._answer(201)
        else:
            self._answer(404 if found is None else 200, found or b"")

    do_PUT = do_GET

    def _answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *words):
        pass


@contextmanager
def seaweedfs(folder, bucket):
    """Yields a client, the endpoint and a credentials file. Its ports are fixed, so run it in the lab's network."""
    import boto3
    from botocore.config import Config

    (folder / "weed").mkdir()
    key_id, secret, endpoint = "tes-key", "tes-secret-0123456789", "http://127.0.0.1:8333"
    identity = {
        "name": "tes",
        "credentials": [{"accessKey": key_id, "secretKey": secret}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    credentials = folder / "s3.ini"
    credentials.write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n")
    command = [*TIED, need_tool("weed"), "server", "-ip=127.0.0.1", f"-dir={folder / 'weed'}", "-s3"]
    command += [f"-s3.config={folder / 's3.json'}", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    session = boto3.Session(key_id, secret, region_name="us-east-1")
    client = session.client("s3", endpoint_url=endpoint, config=Config(proxies={}))

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", 8333)):
            return True

    with open(folder / "weed.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            eventually(listens, 120)
            client.create_bucket(Bucket=bucket)
            yield client, endpoint, credentials
        finally:
            server.kill()
