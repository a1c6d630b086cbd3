"""The programs in the last release's manual still run. They are read from git."""

import subprocess

import pytest

from tests.docs.pages import ROOT, code_of, run_python

RELEASE = "b975b73"
# The changelog gives these breaks.
BROKEN = {"docs/architecture.md"}


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


@pytest.mark.large
@pytest.mark.timeout(900)
def test_the_programs_of_the_last_releases_manual_run(tmp_path_factory):
    pages = {name for name in git("ls-tree", "-r", "--name-only", RELEASE).split() if name.endswith(".md")}
    programs = {name: code for name in sorted(pages - BROKEN) if (code := code_of(git("show", f"{RELEASE}:{name}")))}
    assert programs
    for name, code in programs.items():
        print(name)
        folder = tmp_path_factory.mktemp("page")
        (folder / "page.py").write_text(code)
        run_python("page.py", folder=folder)
