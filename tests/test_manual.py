"""The manual and the help are true: their commands parse or run, and their links, keys and messages exist."""

import argparse
import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

from slurmflash.cli.main import parser
from slurmflash.cli.submit import sort_words
from slurmflash.config import values
from slurmflash.config.groups import group_of
from slurmflash.config.load import load
from slurmflash.config.references import prepare
from slurmflash.config.sweep import SweepTask, expand

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCES = [*(ROOT / "slurmflash").rglob("*.py")]


def blocks(page, language, under=""):
    text = page.read_text().partition(f"## {under}\n")[2].partition("\n## ")[0] if under else page.read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def parsers(top=None):
    yield (top := top or parser())
    for action in top._actions:
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from parsers(below)


def check_command(line):
    """What follows `slurmflash` in a command of ours must be accepted, short of running it."""
    if not (found := re.search(r"(?:^|[ '])(?:slurmflash|\S*(flashrun).sbatch) (.*)", line)) or "[KEY=" in line:
        return
    words = shlex.split(found[2].removesuffix("'") if "--wrap" in line else found[2], comments=True)
    words = ["run"] * bool(found[1]) + (words[: words.index("--")] if "--" in words else words)
    if words[0] == "submit":
        settings = sort_words(words[1:])[2]
    else:
        arguments, more = parser().parse_known_args(words)
        settings = [*getattr(arguments, "settings", ()), *more]
    for task in expand(settings, []) if "--multirun" in words else [SweepTask(settings, [], [])]:
        for setting in task.settings:
            if not group_of(setting):
                prepare(*setting.split("=", 1))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith(("slurmflash ", "sbatch ", "srun ")):
                check_command(line)
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "x", prose)):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_command_has_help_with_examples_that_parse():
    for each in [*parsers()][1:]:
        assert each.description and "slurmflash" in each.epilog.partition("examples:")[2], each.prog
        assert all(action.help or action.choices for action in each._actions), each.prog
        for line in each.epilog.partition("\n\n")[0].splitlines()[1:]:
            check_command(re.split(r"  +", line.strip())[0] if "$(" not in line else "")
        assert "%" not in each.format_usage() and each.format_help()
    run = next(each for each in parsers() if each.prog == "slurmflash run")
    assert all(f"  {key}=" in run.format_help() for key in values.KEYS)


@pytest.mark.parametrize("page", ["moving", "troubleshooting", "limits", "watching", "trust", "jobs"])
def test_the_settings_that_a_page_names_exist(page):
    groups = "|".join({key.partition(".")[0] for key in values.KEYS})
    for key in re.findall(rf"[` ]((?:{groups})\.[a-z_.0-9]*[a-z])[`=]", (DOCS / f"{page}.md").read_text()):
        assert key in values.KEYS or key == "run.json", key


def test_every_message_in_the_troubleshooting_page_is_one_of_ours():
    texts = [(ROOT / "sbin/flashrun.sbatch").read_text()]
    for source in SOURCES:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.JoinedStr):
                texts.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(messages) > 30 and not [message for message in messages if message not in "\n".join(texts)]


def test_every_kind_of_event_is_in_the_manual():
    calls = [re.findall(r'(?:emit|\._tell)\(\s*"(\w+)"', source.read_text()) for source in SOURCES]
    kinds, manual = {kind for found in calls for kind in found}, (DOCS / "events.md").read_text()
    assert len(kinds) > 25 and not [kind for kind in kinds if f"`{kind}`" not in manual]


def test_every_flag_of_torchrun_is_in_the_manual():
    from torch.distributed.run import get_args_parser

    manual = (DOCS / "moving.md").read_text() + "`--help"
    flags = [[flag for flag in action.option_strings if flag[1] == "-"] for action in get_args_parser()._actions]
    assert not [names for names in flags if names and not any(f"`{name}" in manual for name in names)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_settings_file_reads_the_same_from_windows(tmp_path, encoding):
    (clean,) = blocks(DOCS / "configuration.md", "yaml")
    (tmp_path / "clean.yaml").write_text(clean)
    (tmp_path / "windows.yaml").write_bytes(clean.replace("\n", "  # a comment\r\n\r\n").encode(encoding))
    config = load([], files=[str(tmp_path / "clean.yaml")])
    assert config.agent.interface == "ib0" and load([], files=[str(tmp_path / "windows.yaml")]) == config


def as_a_user(folder, commands, **env):
    (folder / "train.py").write_text(*blocks(DOCS / "quickstart.md", "python"))
    env = os.environ | env
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(["bash", "-exc", commands], cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_quick_start_and_the_commands_that_follow_it(tmp_path):
    commands = [*blocks(DOCS / "quickstart.md", "sh", "On this machine"), *blocks(DOCS / "watching.md", "sh")]
    commands.append(f"python -c {shlex.quote(*blocks(DOCS / 'events.md', 'python'))}")
    output = as_a_user(tmp_path, "\n".join(commands))
    assert "runs/first: finished" in output and '"state": "finished"' in output
    assert re.search(r"^100 \d.*\n200 \d", output, re.MULTILINE) and (tmp_path / "report.html").exists()
    assert (tmp_path / "alerts.txt").read_text() == "finish: all workers finished\n"


@pytest.mark.cluster
@pytest.mark.further
def test_the_quick_start_on_slurm(cluster):
    output = as_a_user(cluster.folder(), *blocks(DOCS / "quickstart.md", "sh", "On Slurm"), **cluster.env)
    assert "0 problems" in output and "runs/second: finished" in output and re.search(r"committed +step 200", output)
