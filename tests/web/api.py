"""A plain HTTP client for an agent's API."""

import json
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage, HTTPSConnection
from urllib.parse import quote, urlsplit


@dataclass
class Answer:
    status: int
    headers: HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def error(self):
        return self.json["error"]


class Api:
    def __init__(self, url, token=None, token_id=None, tls=None):
        self.url, self.token, self.token_id, self.tls = url, token, token_id, tls

    @staticmethod
    def of(site, *options):
        made = site.json("token", "create", *options)
        return Api(made["url"], made["token"], made["id"])

    def begin(self, method, path, body=None, headers=None):
        address = urlsplit(self.url).netloc
        connection = (
            HTTPSConnection(address, timeout=60, context=self.tls)
            if self.tls
            else HTTPConnection(address, timeout=60)
        )
        given = {"Connection": "close"} | ({"Authorization": f"Bearer {self.token}"} if self.token else {})
        connection.request(
            method, path, json.dumps(body) if isinstance(body, dict) else body, given | (headers or {})
        )
        return connection.getresponse()

    def ask(self, method, path, body=None, headers=None, status=None):
        with self.begin(method, path, body, headers) as response:
            answer = Answer(response.status, response.headers, response.read())
        assert answer.status == status if status else answer.status < 300, (answer.status, answer.content)
        return answer

    def get(self, path, **options):
        return self.ask("GET", path, **options)

    def submit(self, name, body=None, **options):
        return self.ask("POST", f"/ndn/k8s/compute/{name}", body, **options)

    def shell(self, script, **details):
        return self.submit(f"app=sh&script={quote(script, safe='')}", details).json["id"]

    def wait(self, job):
        return self.get(f"/ndn/k8s/status/{job}?wait=50").json

    def cancel(self, job):
        return self.ask("POST", f"/ndn/k8s/status/{job}/cancel").json
