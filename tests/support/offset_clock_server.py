"""Runs `housecall serve` with debug logging and a clock offset.

The first argument is the path of a file that holds the offset in seconds. The rest go to `serve`.
"""

import logging
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from housecall_cli.commands import serve
from housecall_cli.main import main
from housecall_server.app import create_app

OFFSET_PATH = Path(sys.argv[1])


def read_offset_clock():
    return datetime.now(UTC) + timedelta(seconds=float(OFFSET_PATH.read_text()))


def create_app_with_offset_clock(settings, **options):
    logging.getLogger().setLevel(logging.DEBUG)
    return create_app(settings, clock=read_offset_clock, **options)


serve.create_app = create_app_with_offset_clock
sys.argv[1] = "serve"
main()
