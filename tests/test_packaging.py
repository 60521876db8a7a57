"""Sounder installs from a wheel and from a git URL, and then works away from its checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *OFFLINE], check=True)


def wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("sounder_rl-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_copy_is_whole(origin, tmp_path):
    site = tmp_path / "site"
    pip("install", origin(tmp_path), "--target", site)

    def output(*command):
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=variables, text=True)

    assert Path(
        json.loads(output("-c", "import json, sounder; print(json.dumps(sounder.__file__))"))
    ).is_relative_to(site)
    assert "atari-appo" in "".join(output(site / "bin" / "sounder", "train", "--help").split())
    assert (site / "sounder" / "py.typed").exists()
    assert (site / "sounder" / "_tools" / "report" / "page.css").exists()
    if origin is git_url:  # Training from it would only repeat the wheel's test, if it has every file.
        files = subprocess.check_output(
            ["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=ROOT / "src", text=True
        )
        assert "sounder/_api.py" in files
        assert [name for name in files.splitlines() if not (site / name).exists()] == []
        return
    first = re.search(r"^sounder (train [^#\n]*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)[1]
    assert (
        " won, "
        in json.loads(output(site / "bin" / "sounder", *first.split(), "--seconds=1", "--json"))["verdict"]
    )
