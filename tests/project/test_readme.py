"""Pastes the README's examples into an empty folder, as a reader would."""

import re
import shlex
import subprocess

import pytest

from folders import ROOT

README = (ROOT / "README.md").read_text("utf-8")


@pytest.fixture
def paste(cli, tmp_path):
    """Writes a section's files, and returns what each of its commands did."""

    def run(heading):
        section = README.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        for source, name in re.findall(r"```python\n(# (\S+)\n.*?)```", section, re.DOTALL):
            (tmp_path / name).write_text(source)
        lines = re.findall("^sdpa-harness (.*)", section, re.MULTILINE)
        return [cli(*shlex.split(line, comments=True)) for line in lines]

    return run


def test_the_first_screen_shows_what_the_command_prints(cli):
    command, shown = re.search(r"```console\n\$ sdpa-harness (.*?[^\\])\n(.*?)```", README, re.DOTALL).groups()
    done = cli(*shlex.split(command.replace("\\\n", "")))

    def words(text):  # The platform, torch and the last digits differ between machines.
        return re.sub(r"\S*\d\S*", "", text).split()

    assert done.returncode == 1
    assert words(done.stdout)[: len(words(shown))] == words(shown)


def test_the_model_needs_its_patch(paste):
    (done,) = paste("A model with its patch")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"team:patch +default +needed", done.stdout)
    assert re.search(r"default +- +fail .*self_attn .* but gradients are wrong", done.stdout)


@pytest.mark.slow
def test_the_kernel_fails_and_gets_its_trigger(paste):
    run, shrink = paste("A kernel")
    assert (run.returncode, shrink.returncode) == (1, 0), shrink.stdout + shrink.stderr
    assert "trigger: needs V's row stride to exceed K's" in shrink.stdout
    assert ("known issue: cpu-nan-lost" in shrink.stdout) == ("cpu-nan-lost" in run.stdout)  # It is torch's fault.


def test_the_pull_request_is_green_and_has_a_history(paste, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.sdpa-harness]\nwhere = "kv_len=..5"\n')  # This keeps it quick.
    for words in ("init -q", "-c user.name=a -c user.email=a commit -qm a --allow-empty"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
    done = paste("A pull request and a nightly matrix")
    assert [each.returncode for each in done] == [0, 0, 0], done[-1].stderr
    assert (tmp_path / "runs/today/report.md").exists()
    assert (tmp_path / "history/history.html").exists()
