"""Logging configuration for the server and worker processes."""

import logging
from typing import Literal

import structlog

# Libraries log at WARNING and above, and these packages at INFO and above.
_INFO_LEVEL_PACKAGES = (
    "housecall_cli",
    "housecall_server",
    "housecall_worker",
    "housecall_data",
    "housecall_stats",
)


def _build_json_formatter() -> logging.Formatter:
    return structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.stdlib.add_log_level,
            structlog.stdlib.add_logger_name,
            structlog.stdlib.ExtraAdder(),
            # A structured traceback would include local variables, which may hold secrets.
            structlog.processors.format_exc_info,
        ],
        processor=structlog.processors.JSONRenderer(),
    )


def configure_logging(log_format: Literal["text", "json"]) -> None:
    """Send log records to standard error in `log_format`."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _build_json_formatter()
        if log_format == "json"
        else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package_name in _INFO_LEVEL_PACKAGES:
        logging.getLogger(package_name).setLevel(logging.INFO)
