"""Tokens, TLS, and what another site's page may not do."""

import asyncio
import os
import socket
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import urlsplit

import pytest

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.protocol import tokens
from lidc_agent.protocol.tokens import NewToken
from lidc_agent.trust.bearers import LINK_S, MAX_PER_USER, Bearers
from lidc_agent.trust.revocations import Revocations
from lidc_agent.web.local_accounts import account_at
from tests.processes import SHELL_APP
from tests.requirements import missing, need_program
from tests.web.api import Api

pytestmark = pytest.mark.xdist_group("web")


def test_every_route_but_the_probes_and_the_page_needs_a_token(ada):
    paths = ada.get("/openapi.json").json["paths"]
    routes = [("GET", "/metrics"), *((method.upper(), path) for path in paths for method in paths[path])]
    for token in (None, "lidc_" + "0" * 64, ada.token[:-1], ada.token_id, "é"):
        for method, path in routes:
            Api(ada.url, token).ask(method, path.replace("{", "").replace("}", ""), status=401)
    for path in ("/healthz", "/readyz", "/", "/openapi.json"):
        Api(ada.url).get(path)


def test_a_token_is_neither_stored_nor_logged_even_from_a_broken_request(served, ada):
    address = urlsplit(ada.url)
    with socket.create_connection((address.hostname, address.port), 30) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {ada.token}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    ada.get(f"/v1/{ada.token}", status=404)
    secret = ada.token.removeprefix("lidc_")
    for path in (served[0].log, *(served[0].dir / "state").glob("agent.db*")):
        assert not [form for form in (secret.encode(), bytes.fromhex(secret)) if form in path.read_bytes()]


def test_a_withdrawn_token_ends_at_once_with_the_log_that_it_follows(served):
    api = Api.of(served[0])
    job = api.shell("while :; do echo on; sleep 0.1; done")
    with api.begin("GET", f"/ndn/k8s/status/{job}/logs?follow=true") as log:
        assert log.readline() == b"on\n"
        served[0].lidc("token", "rm", api.token_id)
        with pytest.raises((IncompleteRead, ConnectionError)):
            log.read()
    assert "withdrawn" in api.get("/v1/me", status=401).error
    served[0].lidc("cancel", job)


def test_a_user_manages_only_their_own_tokens_and_loses_them_when_revoked(served, sites, ada):
    a, laptop = served[0], sites.folder("laptop")
    laptop.lidc("join", a.lidc("invite", "--user", "dee").stdout.strip())
    own, given = Api.of(laptop), Api.of(a, "--user", "dee")
    assert laptop.json("status", own.wait(own.shell("true"))["id"])["state"] == "Completed"
    assert [token["id"] for token in laptop.json("token", "ls")] == [own.token_id, given.token_id]
    for words in (("create", "--user", "ada"), ("create", "--admin"), ("rm", ada.token_id)):
        laptop.lidc("token", *words, status=1)
    a.lidc("revoke", "--user", "dee")
    for api in (own, given):
        assert "dee@a was revoked" in api.get("/v1/peers", status=401).error
    again = Api.of(a, "--user", "dee")
    assert again.wait(again.shell("true"))["state"] == "Completed"
    own.get("/v1/me", status=401)


def test_a_token_works_only_for_the_account_that_first_used_it_also_after_a_restart(sites):
    if os.geteuid():
        missing("root, to act as another account")
    a = sites.org("a", apps={})
    api = Api.of(a, "--admin")

    def status_as(uid):
        address = urlsplit(api.url)
        os.seteuid(uid)  # A socket belongs to the account that made it.
        try:
            made = socket.socket()
        finally:
            os.seteuid(0)
        with closing(HTTPConnection(address.netloc)) as connection:
            connection.sock = made
            made.settimeout(60)
            made.connect((address.hostname, address.port))
            connection.request("GET", "/v1/me", headers={"Authorization": f"Bearer {api.token}"})
            return connection.getresponse().status

    assert status_as(60001) == 200
    a.stop()
    a.start().lidc("jobs")
    assert [status_as(uid) for uid in (60002, 60001, 0, 60002)] == [401, 200, 200, 401]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_account_at_a_connections_other_end_is_known_until_it_closes(host):
    try:
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        missing(f"the address {host}")
    with server, socket.create_connection(server.getsockname()[:2]) as client, server.accept()[0] as accepted:
        ends = accepted.getpeername(), accepted.getsockname()
        assert account_at(*ends) == os.geteuid()
        client.close()
        assert account_at(*ends) is None


async def test_tokens_expire_and_are_bounded_and_a_links_opens_nothing_but_once(world):
    a = await world.org("a")
    session, none = a.session(), Revocations()
    bearers: Bearers = a.agent.tokens.bearers
    plain = (await session.call(tokens.MINT, NewToken(2 * LINK_S))).secret
    link, late = [(await session.call(tokens.MINT, NewToken(9999, for_link=True))).secret for _ in range(2)]
    opened = bearers.exchange(link, none)
    for attempt in (
        lambda: bearers.check(late, none),
        lambda: bearers.exchange(link, none),
        lambda: bearers.exchange(plain, none),
    ):
        with pytest.raises(LidcError, match="not one of this agent's"):
            attempt()
    await asyncio.sleep(LINK_S + 1)
    assert bearers.check(plain, none).token.user == "ada"
    with pytest.raises(LidcError, match="expired at"):
        bearers.exchange(late, none)
    await asyncio.sleep(LINK_S)
    with pytest.raises(LidcError, match="expired at"):
        bearers.check(plain, none)
    assert bearers.check(opened, none)
    for _ in range(MAX_PER_USER - 1):
        await session.call(tokens.MINT, NewToken(60))
    with pytest.raises(LidcError, match="the limit"):
        await session.call(tokens.MINT, NewToken(60))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "evil.example"},
    ],
)
def test_another_site_is_refused_even_with_a_token(ada, headers):
    for method, path in (("GET", "/"), ("GET", "/v1/jobs"), ("POST", "/ndn/k8s/compute/app=sh&script=true")):
        assert "Access-Control-Allow-Origin" not in ada.ask(method, path, headers=headers, status=403).headers


def test_a_tunnel_on_another_port_is_let_in(ada):
    ada.get("/v1/me", headers={"Host": "localhost:8080", "Origin": "http://localhost:8080"})


def test_data_and_logs_cannot_run_as_a_page(ada):
    job = ada.wait(ada.shell("echo '<script>1</script>' | tee a.html.out"))
    for path in (job["outputs"][0], f"/ndn/k8s/status/{job['id']}/logs"):
        headers = ada.get(path).headers
        assert (headers["X-Content-Type-Options"], "html" in headers["Content-Type"]) == ("nosniff", False)
        assert "sandbox" in headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('listen = "0.0.0.0:8080"', "needs TLS"),
        ('listen = "hpc.example.org:8080"', "needs TLS"),
        ('certificate = "c.pem"', "both"),
        ('url = "https://hpc.example.org"', "fixed port"),
        ("listen = true", "HOST:PORT"),
        ('monitor = "9464"', "HOST:PORT"),
        ('url = "http://hpc.example.org"', "https://"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused_with_their_line(tmp_path, table, words):
    (tmp_path / "lidc.toml").write_text(f"[http]\n{table}\n")
    with pytest.raises(LidcError, match=rf"lidc.toml:2.*{words}"):
        _ = Folder(tmp_path).settings


def test_with_a_certificate_it_speaks_only_tls_and_keeps_its_port_and_tokens_across_a_restart(sites):
    site = sites.org("a", apps={"sh.toml": SHELL_APP}, start=False)
    with open(site.dir / "lidc.toml", "a") as file:
        file.write('\n[http]\ncertificate = "c.pem"\nkey = "k.pem"\n')
    assert "c.pem" in site.lidc("agent", status=1).stderr
    making = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -out c.pem -keyout k.pem"
    )
    command = [need_program("openssl"), *making.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=site.dir, check=True, capture_output=True)
    for path in (site.dir / "keys").glob("issuer.*"):  # The folder's own user needs none.
        path.unlink()
    api = Api.of(site.start())
    assert "no issuing key" in site.lidc("token", "create", "--user", "ada", status=1).stderr
    with pytest.raises(ConnectionError):
        api.get("/healthz")
    api.tls = ssl.create_default_context(cafile=site.dir / "c.pem")
    job = api.wait(api.shell("true"))
    assert site.stop() == 0
    site.start().lidc("peers")
    assert site.json("info")["http"] == api.url
    assert (api.url[:6], api.wait(job["id"])["state"]) == ("https:", "Completed")


def test_a_backup_does_not_bring_a_withdrawn_token_back(sites):
    site = sites.org("a", apps={})
    api = Api.of(site)
    api.ask("PUT", "/ndn/k8s/data/a/kept", b"kept")
    site.lidc("backup", "a.tar")
    site.lidc("token", "rm", api.token_id)
    site.lidc("restore", "a.tar")
    assert Api.of(site).get("/ndn/k8s/data/a/kept").content == b"kept"
    api.get("/v1/me", status=401)
