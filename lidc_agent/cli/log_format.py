"""Formats the agent's log as text or as JSON lines."""

import json
import logging
import re
from datetime import UTC, datetime

from lidc_agent.cli.output import plain
from lidc_agent.protocol.request import JOB_ID

_JOB = re.compile(rf"\b{JOB_ID}\b")


class _Text(logging.Formatter):
    """Writes a log record as one line of text."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


class _Json(logging.Formatter):
    """Writes a log record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
        }
        # The first job id in a line is the job's own, since it comes before any text from a user or a peer.
        if job := _JOB.search(message):
            entry["job"] = job[0]
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry).replace("\x7f", "\\u007f")


def start_logging(kind: str, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if kind == "json" else _Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("lidc_agent").setLevel(logging.DEBUG if verbose else logging.INFO)
