"""Drives the installed Chromium with Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

DESKTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
DISPLAY_MODES = [
    (viewport, color_scheme)
    for viewport in (DESKTOP_VIEWPORT, PHONE_VIEWPORT)
    for color_scheme in ("light", "dark")
]


def find_chromium_executable():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)


@contextmanager
def launch_browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium_executable(), args=["--disable-gpu"]
        )
        yield browser
        browser.close()


class BrowserTab:
    """A tab that records script errors, console errors and external requests in `errors`."""

    def __init__(self, browser, url, **options):
        self.url = url
        self.errors = []
        self.context = browser.new_context(base_url=url, viewport=DESKTOP_VIEWPORT, **options)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", self._record_console_error)
        self.page.on("request", self._record_external_request)

    def _record_console_error(self, message):
        if message.type == "error" and "the server responded with" not in message.text:
            self.errors.append(message.text)

    def _record_external_request(self, request):
        if not request.url.startswith(self.url):
            self.errors.append(request.url)

    def load_cookies(self, web_client):
        self.context.clear_cookies()
        cookies = web_client.cookies.items()
        self.context.add_cookies(
            [{"name": name, "value": value, "url": self.url} for name, value in cookies]
        )

    def set_display_mode(self, viewport, color_scheme):
        self.page.set_viewport_size(viewport)
        self.page.emulate_media(color_scheme=color_scheme)

    def save_screenshots(self, path, output_prefix):
        self.page.goto(path)
        for viewport, color_scheme in DISPLAY_MODES:
            self.set_display_mode(viewport, color_scheme)
            self.page.screenshot(
                path=f"{output_prefix}-{viewport['width']}-{color_scheme}.png", full_page=True
            )
