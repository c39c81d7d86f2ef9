"""Saves screenshots of every page: desktop and phone, light and dark.

Usage: python -m tests.tools.screenshots OUTPUT_DIRECTORY
"""

import sys
import tempfile
from pathlib import Path

from housecall_server.settings import ServerSettings
from tests.support import demo_site
from tests.support.browser import BrowserTab, launch_browser
from tests.support.server_harness import ServerHarness


def save_all_screenshots(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        ServerHarness(ServerSettings(home=home)).run_server() as server,
        launch_browser() as browser,
    ):
        server.context.bundled_models.extend(demo_site.BASELINE_SCORES)
        tab = BrowserTab(browser, server.url)
        tab.save_screenshots("/", output_directory / "00-no-challenge")
        server.create_default_challenge()
        for index, (web_client, path) in enumerate(demo_site.populate_server(server), start=1):
            tab.load_cookies(web_client)
            file_prefix = f"{index:02}{path[:32].replace('/', '-')}"
            tab.save_screenshots(path, output_directory / file_prefix)


if __name__ == "__main__":
    save_all_screenshots(Path(sys.argv[1]))
