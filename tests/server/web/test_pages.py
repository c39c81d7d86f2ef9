"""Every page, with and without data, in Chromium."""

from axe_playwright_python.base import AXE_SCRIPT

from tests.support import browser as support_browser
from tests.support import demo_site
from tests.support.server_fixtures import on_sqlite
from tests.support.web_client import PASSWORD, WebClient

pytestmark = on_sqlite

LIST_VIOLATIONS_SCRIPT = """async () => {
    const {violations} = await axe.run({resultTypes: ["violations"]});
    return violations.map(({id, nodes}) => `${id}: ${nodes[0].html.slice(0, 120)}`);
}"""
HAS_OVERFLOW_SCRIPT = "document.documentElement.scrollWidth > innerWidth"


def test_every_page_passes_axe_fits_a_phone_and_loads_nothing_from_other_hosts(server, browser):
    tab, problems = support_browser.BrowserTab(browser, server.url), []
    server.context.bundled_models.append("logistic")
    for user, path in demo_site.populate_server(server):
        tab.load_cookies(user)
        tab.page.goto(path)
        tab.page.evaluate(AXE_SCRIPT)
        for viewport, color_scheme in [
            (support_browser.DESKTOP_VIEWPORT, "light"),
            (support_browser.PHONE_VIEWPORT, "dark"),
        ]:
            tab.set_display_mode(viewport, color_scheme)
            violations = tab.page.evaluate(LIST_VIOLATIONS_SCRIPT)
            if tab.page.evaluate(HAS_OVERFLOW_SCRIPT):
                violations.append("horizontal overflow")
            problems += [(path, color_scheme, violation) for violation in violations]
    assert (problems, tab.errors) == ([], [])
    tab.page.evaluate("document.querySelector('img').removeAttribute('alt')")
    assert tab.page.evaluate(LIST_VIOLATIONS_SCRIPT), "axe did not detect a missing alt attribute"


def press_tab_until(page, name):
    for _ in range(60):
        page.keyboard.press("Tab")
        label, outline_style = page.evaluate(
            "[document.activeElement.labels?.[0] ?? document.activeElement].map("
            "(e) => [e.innerText, getComputedStyle(document.activeElement).outlineStyle])[0]"
        )
        assert outline_style != "none"
        if label.strip().startswith(name):
            return
    raise AssertionError(f"The Tab key never reaches {name}.")


def test_a_keyboard_alone_registers_creates_a_team_and_leaves_it(server, browser):
    page = support_browser.BrowserTab(browser, server.url).page
    page.goto("/challenges/c/team")

    def operate_control(name, *, key=None, text=None):
        press_tab_until(page, name)
        if text:
            page.keyboard.type(text)
        elif key:
            page.keyboard.press(key)
        else:
            with page.expect_navigation():
                page.keyboard.press("Enter")

    operate_control("Register")
    operate_control("Name", text="A")
    operate_control("E-mail", text="a@example.org")
    operate_control("Password", text=PASSWORD)
    operate_control("Register")
    operate_control("Skip", key="Enter")
    operate_control("Team name", text="Keys")
    operate_control("I accept", key="Space")
    operate_control("Make the team")
    operate_control("Leave", key="Enter")
    operate_control("Yes, leave")
    assert "You have left the team" in page.inner_text("main")


def test_the_leaderboard_updates_automatically_keeps_the_focus_and_can_be_paused(server, browser):
    first_team, second_team = (
        WebClient(server, name).create_team(name).create_team_client() for name in "AB"
    )
    server.submit_and_score(first_team, 0.6)
    page = support_browser.BrowserTab(browser, server.url).page
    page.clock.install()
    page.goto("/challenges/c")
    page.get_by_role("button", name="Pause updates").click()
    server.submit_and_score(second_team, 0.9)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.clock.run_for(10_000)
    page.get_by_role("link", name="A", exact=True).focus()
    assert requested_urls == []
    page.get_by_role("button", name="Pause updates").dispatch_event("click")
    page.get_by_text("B is first").wait_for()
    assert page.evaluate("document.activeElement.innerText") == "A"


def test_pages_work_without_scripts(server, browser):
    user = WebClient(server, "a").create_team("A")
    submission_id = user.create_team_client().create_submission()
    tab = support_browser.BrowserTab(browser, server.url, java_script_enabled=False)
    tab.load_cookies(user)
    tab.page.goto(f"/submissions/{submission_id}")
    tab.page.get_by_role("button", name="Cancel…").click()
    tab.page.get_by_role("button", name="Yes, cancel").click()
    assert "Dry run on synthetic data cancelled" in tab.page.inner_text("main")
