import re
import tomllib

import pytest

from housecall_cli.main import COMMANDS
from housecall_cli.settings import Settings
from housecall_core.challenge_spec import ChallengeSpec, Quota
from housecall_core.contract import ResourceLimits
from housecall_core.states import FailureReason
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/settings.md", Settings.model_fields),
        ("reference/contract.md", ResourceLimits.model_fields),
        ("reference/runs.md", FailureReason),
    ],
)
def test_every_setting_limit_and_reason_has_a_row(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"| `{name}` |" not in text] == []


def test_every_command_is_in_the_command_reference():
    text = (DOCS / "reference/cli.md").read_text()
    assert [name for name in COMMANDS if not re.search(f"`{name}\\b", text)] == []


def test_the_example_challenges_are_valid_and_show_the_defaults():
    text = (DOCS / "guides/organizer.md").read_text()
    text += (DOCS / "reference/challenge.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    specs = [ChallengeSpec(**tomllib.loads(example)) for example in examples]
    assert len(specs) == 3
    assert all((spec.quota, spec.limits) == (Quota(), ResourceLimits()) for spec in specs)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_link_has_a_target(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]


def test_every_page_is_linked_from_the_readme():
    readme = (ROOT / "README.md").read_text()
    pages = [str(path.relative_to(ROOT)) for path in DOCS.rglob("*.md")]
    assert [page for page in pages if f"]({page}" not in readme] == []


def test_every_page_that_the_source_names_exists():
    sources = [*ROOT.glob("*/housecall_*/**/*.*"), ROOT / "compose.yaml", ROOT / "constraints.txt"]
    pages = {
        page
        for path in sources
        if path.suffix in {".py", ".html", ".toml", ".md", ".yaml", ".txt"}
        for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []
