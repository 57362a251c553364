"""The [http] table of lidc.toml. docs/http.md explains it."""

import re
from ipaddress import ip_address

from lidc_agent.backends.options import Table
from lidc_agent.net.address import split_address
from lidc_agent.tomlfile import TomlFile


class HttpOptions(Table, frozen=True):
    # Many agents may share a machine, so no port is fixed. With false, there is no API and no dashboard.
    listen: str | bool = "127.0.0.1:0"
    certificate: str | None = None
    key: str | None = None
    # How users reach `listen`, if by another name or through a proxy.
    url: str | None = None
    # Serves only the probes and the metrics, with neither TLS nor a token.
    monitor: str | None = None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_http(options: HttpOptions, file: TomlFile) -> None:
    if options.listen is True or options.listen == "":
        raise file.error("give HOST:PORT, or false", "http", "listen")
    if bool(options.certificate) != bool(options.key):
        raise file.error("give both `certificate` and `key`", "http", "key" if options.key else "certificate")
    if isinstance(options.listen, str):
        with file.at("http", "listen"):
            host, _ = split_address(options.listen)
        if not (is_loopback(host) or options.certificate):
            raise file.error("beyond loopback, HTTP needs TLS; set `certificate` and `key`", "http", "listen")
    if options.monitor is not None:
        with file.at("http", "monitor"):
            split_address(options.monitor)
    if options.url is not None:
        found = re.fullmatch(r"(https?)://(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(:[0-9]{1,5})?/?", options.url)
        if not found or not (found[1] == "https" or is_loopback(found[2] or found[3])):
            raise file.error("write https://HOST or https://HOST:PORT, in lower case", "http", "url")
        if isinstance(options.listen, str) and not split_address(options.listen)[1]:
            raise file.error("a fixed `url` needs a fixed port in `listen`", "http", "url")
