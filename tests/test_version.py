import re
from pathlib import Path

from typer.testing import CliRunner

from gpudcis.cli import app


def test_version_option_prints_latest_changelog_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    outcome = CliRunner().invoke(app, ["--version"])
    assert (outcome.exit_code, outcome.output) == (0, f"gpudcis {re.findall(r'^## (.+)', changelog, re.M)[0]}\n")
