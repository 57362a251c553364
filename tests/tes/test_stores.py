"""A task's URLs lead only into the stores that the admin has listed for its user."""

import os
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.tes.stores import https
from lidc_agent.tes.stores.access import Access, Forbidden, below
from lidc_agent.tes.stores.disk import DiskPlace
from lidc_agent.tes.stores.interface import Stop
from tests.power import power_cut_after
from tests.tes.servers import WebStore


def access_to(tmp_path, *stores, user="ada"):
    (tmp_path / "agent").mkdir(exist_ok=True)
    (tmp_path / "agent/lidc.toml").write_text("".join(f"[[tes.stores]]\n{store}\n" for store in stores))
    return Access(Folder(tmp_path / "agent"), user)


def store(url, more="write = true", users='"ada"'):
    return f'url = "{url}"\nusers = [{users}]\n{more}'


@pytest.fixture
def disk(tmp_path):
    for folder in ("ada/in", "bob", "ref"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").write_text(folder)
    own = store(f"file://{tmp_path}/{{user}}", users='"*"')
    return access_to(tmp_path, own, store(f"file://{tmp_path}/ref/", ""))


def fetch(access, url, tmp_path):
    return access.place(str(url)).fetch(tmp_path / "scratch", Stop())


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/ada-2/x",
        "https://data.example/public",
        "s3://bucket/ada/../bob/x",
        "s3://other/ada/x",
        "https://data.example/public-not/x",
        "https://data.example:8443/public/x",
        "https://data.example.other.example/public/x",
        "https://data.example@other.example/public/x",
        "https://data.example/public/%2e%2e/x",
        "https://data.example/public/%252e%252e/x",
        "https://data.example/public/..%2fx",
        "https://data.example/public/..;/x",
        "https://data.example/public/..\\x",
        "http://data.example/public/x",
        "file:///data/ada/%2E%2E/bob",
        "file://host/data/ada/x",
        "/data/ada/../bob",
        "/data/adam",
        "data/ada/x",
        "gs://bucket/ada/x",
    ],
)
def test_a_url_outside_the_stores_is_refused(tmp_path, url):
    roots = "s3://bucket/{user}", "https://data.example/public/", "file:///data/ada"
    access = access_to(tmp_path, *map(store, roots))
    for inside in ("https://DATA.example:443/public/a%20b?key=1", "/data/ada/x", "file:///data/ada"):
        assert access.place(inside)
    with pytest.raises((Forbidden, UsageError)):
        access.place(url)


def test_a_store_is_only_for_its_users_and_is_read_only_by_default(tmp_path, disk):
    with pytest.raises(Forbidden, match="no store that ada may write to"):
        disk.place(f"{tmp_path}/ref/file", writing=True)
    with pytest.raises(Forbidden, match="no store that bob may read"):
        Access(Folder(tmp_path / "agent"), "bob").place(f"{tmp_path}/ref/file")


def test_links_are_followed_within_the_stores_and_never_out_of_them(tmp_path, disk):
    (tmp_path / "ada/in/genome").symlink_to(tmp_path / "ref/file")
    (tmp_path / "ada/in/none").mkdir()
    listing = fetch(disk, tmp_path / "ada/in", tmp_path).listing
    assert [(one.path, one.size_bytes) for one in listing.entries] == [("file", 6), ("genome", 3)]
    assert listing.empty_folders == ("none",)

    (tmp_path / "ada/in/out").symlink_to(tmp_path / "bob")
    for path in ("ada/in", "ada/in/out", "ada/in/out/file"):
        with pytest.raises(Forbidden, match="through a link"):
            fetch(disk, tmp_path / path, tmp_path)
    for path in ("ada/in/out/file", "ada/in/out/new/file", "ada/in/genome"):
        with pytest.raises(Forbidden, match="through a link"):
            disk.place(f"{tmp_path}/{path}", writing=True).write(tmp_path / "ada/in/file", Stop())
    assert (os.listdir(tmp_path / "bob"), (tmp_path / "ref/file").read_text()) == (["file"], "ref")


def test_a_users_own_folder_cannot_be_a_link_to_anothers(tmp_path, disk):
    (tmp_path / "eve").symlink_to(tmp_path / "bob")
    with pytest.raises(Forbidden, match="through a link"):
        fetch(Access(Folder(tmp_path / "agent"), "eve"), tmp_path / "eve/file", tmp_path)


def test_no_store_opens_the_agents_own_files(tmp_path):
    bucket = store("s3://bucket", f'credentials = "{tmp_path}/s3.ini"')
    access = access_to(tmp_path, store(f"file://{tmp_path}"), bucket)
    for path in ("agent/lidc.toml", "s3.ini", ""):
        with pytest.raises(Forbidden, match="the agent's own files"):
            fetch(access, tmp_path / path, tmp_path)


def test_an_output_appears_whole_with_its_folders_permissions(tmp_path, disk):
    (tmp_path / "ada").chmod(0o2770)
    target, stopped = tmp_path / "ada/new/a b%", Stop()
    place = disk.place(below(f"file://{tmp_path}/ada/", "new/a b%"), writing=True)
    place.write(tmp_path / "ref/file", Stop())
    stopped.set()
    with pytest.raises(LidcError, match="stopped"):
        place.write(tmp_path / "bob/file", stopped)
    assert (os.listdir(target.parent), target.read_text()) == ([target.name], "ref")
    assert [path.stat().st_mode & 0o7777 for path in (target.parent, target)] == [0o2770, 0o660]


def test_redirects_are_followed_within_the_stores_and_never_out_of_them(tmp_path):
    with WebStore(tmp_path) as web:
        ca = f'ca = "{web.ca}"'
        access = access_to(
            tmp_path, store(f"{web.url}/ada", f"write = true\n{ca}"), store(f"{web.url}/ref", ca)
        )
        web.files |= {
            "/ada/a": "/ref/b",
            "/ref/b": b"genome",
            "/ada/c": "../bob/d?key=secret",
            "/bob/d": b"no",
        }
        assert fetch(access, f"{web.url}/ada/a", tmp_path).path.read_bytes() == b"genome"
        with pytest.raises(Forbidden, match="/bob/d is in no store"):
            fetch(access, f"{web.url}/ada/c", tmp_path)
        with pytest.raises(Forbidden, match="may write to"):
            access.place(f"{web.url}/ada/a", writing=True).write(web.ca, Stop())
        assert web.asked == [("GET", "/ada/a"), ("GET", "/ref/b"), ("GET", "/ada/c"), ("PUT", "/ada/a")]
        with pytest.raises(LidcError, match="certificate is not trusted"):
            fetch(access_to(tmp_path, store(web.url)), f"{web.url}/ref/b", tmp_path)


def test_an_s3_server_cannot_redirect_the_agent(tmp_path):
    with WebStore(tmp_path) as web:
        access = access_to(tmp_path, store("s3://bucket", f'endpoint = "{web.url}"\nca = "{web.ca}"'))
        web.files |= {"/bucket/a": f"{web.url}/elsewhere", "/elsewhere": b"no"}
        with pytest.raises(LidcError, match="answers 307"):
            fetch(access, "s3://bucket/a", tmp_path)
        assert {path for _, path in web.asked} <= {"/bucket/a", "/bucket"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (store("/data"), "write file:///FOLDER"),
        (store("http://data.example"), "write file:///FOLDER"),
        (store("file:///data/{name}"), "only {user}"),
        (store("file:///data", 'region = "x"'), "only with an s3"),
        ('url = "file:///data"', "users"),
    ],
)
def test_a_mistake_in_a_store_is_named(tmp_path, text, cause):
    with pytest.raises(LidcError, match=cause):
        access_to(tmp_path, text).stores()


@pytest.mark.parametrize("elsewhere", ["s3://localhost/ada/a", "file://localhost/data/ada/a"])
def test_a_redirect_to_another_kind_of_store_is_not_taken_for_a_web_server(tmp_path, monkeypatch, elsewhere):
    with WebStore(tmp_path) as web:

        def connection(server, **options):
            assert f"https://{server}" == web.url
            return HTTPSConnection(server, **options)

        monkeypatch.setattr(https, "HTTPSConnection", connection)
        others = store("s3://localhost/ada"), store("file:///data/ada")
        access = access_to(tmp_path, store(web.url, f'ca = "{web.ca}"'), *others)
        web.files["/a"] = elsewhere
        with pytest.raises(Forbidden, match="not an https:// URL"):
            fetch(access, f"{web.url}/a", tmp_path)


def test_a_folders_files_go_below_it_whatever_its_name(tmp_path, disk):
    for folder in (f"file://{tmp_path}/ada/why?", f"{tmp_path}/ada/no#1?"):
        disk.place(below(folder, "a?b"), writing=True).write(tmp_path / "ref/file", Stop())
        assert Path(folder.removeprefix("file://"), "a?b").read_text() == "ref"
    assert below("https://data.example/d?key=1#part", "a#b") == "https://data.example/d/a%23b?key=1"
    assert below("https://data.example/d#part", "a") == "https://data.example/d/a"


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:se/cret@bucket/a",
        "https://ada:se/cret@data.example/a",
        "https://ada:cret?@data.example/a",
        "https://ada:se@cret@data.example/a",
        "https://data.example/a?key=cret",
        "https://data.example/a#key=cret",
    ],
)
def test_a_refusal_does_not_repeat_a_urls_secret(tmp_path, url):
    with pytest.raises(LidcError) as refusal:
        access_to(tmp_path).place(url)
    assert "cret" not in str(refusal.value)


def test_no_store_can_replace_what_the_agent_trusts_or_its_socket(tmp_path):
    home = tmp_path / ("long" * 25)
    home.mkdir()
    web = store("https://data.example", f'ca = "{tmp_path}/ca.pem"')
    access = access_to(home, store("file:///"), web)
    socket = Folder(home / "agent").socket
    assert not socket.is_relative_to(home)
    for path in (socket, tmp_path / "ca.pem"):
        with pytest.raises(Forbidden, match="the agent's own files"):
            fetch(access, path, tmp_path)


def test_an_output_on_disk_outlasts_a_power_cut(tmp_path):
    (source := tmp_path / "source").write_text("result")
    (share := tmp_path.resolve() / "share").mkdir()
    with power_cut_after(share):
        DiskPlace(share / "new/folder/out", Path.resolve).write(source, Stop())
    assert (share / "new/folder/out").read_text() == "result"
