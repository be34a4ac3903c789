"""The service's own log: JSON lines on standard error, or text on a terminal."""

import logging
import sys

from pythonjsonlogger.json import JsonFormatter

from graphlathe_app.settings import Settings


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if (settings.log_format or ("text" if sys.stderr.isatty() else "json")) == "json":
        names = {"levelname": "level", "name": "logger"}
        formatter: logging.Formatter = JsonFormatter(
            "%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True
        )
    else:
        pattern = "%(asctime)s %(levelname)-7s %(message)s %(job_id)s"
        formatter = logging.Formatter(pattern, "%H:%M:%S", defaults={"job_id": ""})
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("graphlathe_app", "graphlathe_workers", "graphlathe_migrations"):
        logging.getLogger(package).setLevel(logging.INFO)
