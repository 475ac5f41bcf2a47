"""The docs are checked against the code, and their examples are run."""

import inspect
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel
from ruamel.yaml import YAML
from typer.main import get_command

import tidecell
from tidecell.cli import make_app
from tidecell.server.api.app import ROUTERS
from tidecell.specs import Job, Resources
from tidecell.specs.files import KINDS, parse_documents

ROOT = Path(__file__).parents[1]
MANUALS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUALS, *sorted(ROOT.glob("examples/*/README.md"))]  # Those have tests of their own.
MANUAL = "\n".join(page.read_text() for page in PAGES)
QUOTED = set(re.findall(r"[\w.-]+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", MANUAL))))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks_of(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for language, text in found if language in languages]


def commands_of(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, (*words, name))
        else:
            yield (*words, name), command


def models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
        parts = [field.annotation for field in annotation.model_fields.values()]
    else:
        parts = get_args(annotation)
    for part in parts:
        yield from models_in(part)


COMMANDS = dict(commands_of(get_command(make_app())))


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


@each_page
def test_documents_and_command_lines_are_valid(page):
    for text in blocks_of(page, "yaml"):
        if text.startswith("apiVersion:"):  # Kubernetes' own, which its tests apply.
            continue
        if text.startswith("# values.yaml"):  # The Helm chart's, which has documents in a list.
            text = "\n---\n".join(map(json.dumps, YAML(typ="safe").load(text)["configuration"]))
            assert parse_documents(text).items
        assert "kind:" not in text or parse_documents(text).items
    script = "".join(blocks_of(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"(?m)^tidecell ([^|<>\n]*)", script):
        words = shlex.split(line, comments=True)
        [name] = [name for name in COMMANDS if tuple(words[: len(name)]) == name]
        COMMANDS[name].make_context("tidecell", words[len(name) :])


def test_the_reference_has_every_key():
    models = {model for kind in KINDS.values() for model in models_in(kind)}
    keys = {
        (model.__name__, f.alias or key)
        for model in models
        for key, f in model.model_fields.items()
    }
    assert {(model, key) for model, key in keys if key not in QUOTED and model != "Driver"} == set()


def test_the_reference_has_every_command_and_option():
    listed = (ROOT / "docs/commands.md").read_text()
    assert [
        name
        for name in COMMANDS
        if not re.search(rf"`{name[0]}\b[^`]*|`{name[0]}`", listed) or name[-1] not in listed
    ] == []
    fields = {f"--{key.replace('_', '-')}" for key in Job.model_fields | Resources.model_fields}
    options = (
        (name, each.opts + each.secondary_opts) for name, c in COMMANDS.items() for each in c.params
    )
    missing = [
        (name, spellings)
        for name, spellings in options
        if spellings[0].startswith("-")
        and not set(spellings) & (QUOTED | (fields if name in (("run",), ("notebook",)) else set()))
    ]
    assert not missing, missing


def test_the_reference_has_every_route_method_and_variable():
    api = (ROOT / "docs/api.md").read_text()
    paths = {r.path for router, _ in ROUTERS for r in router.routes if r.include_in_schema}
    parts = {part for path in paths for part in re.findall(r"/[a-z-]+", path)}
    methods = {f"`{name}(" for name in dir(tidecell.Client) if name[0] != "_"} - {"`close("}
    assert {each for each in parts | methods | set(tidecell.__all__) if each not in api} == set()
    source = (ROOT / "src/tidecell/backends/environment.py").read_text()
    assert set(re.findall(r'"(TIDECELL_[A-Z_]+)"', source)) <= QUOTED


@pytest.mark.parametrize(
    "page", [p for p in MANUALS if blocks_of(p, "console")], ids=lambda p: p.name
)
def test_a_pages_terminal_examples_print_what_it_shows(live, page):
    def shape(text):
        return re.sub(r"\d+(m\d+s|m|h)|[\d:-]{8,}", "TIME", text).split()

    (live.folder / "examples").symlink_to(ROOT / "examples")
    for script in ("train.py", "try.py", "report.py"):
        live.write("print('done')", script)
    live.up(gpus=4).apply("{kind: Tenant, name: studio/moba}")
    for line, shown in re.findall(
        r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks_of(page, "console"))
    ):
        program, *words = shlex.split(line, comments=True)
        printed = live.cli(*words).stdout
        assert program == "tidecell"
        assert not shown or shape(printed) == shape(shown)


def test_the_python_examples_run(live):
    live.up().write("print('trained')", "train.py")
    live.write("import sys; print(sys.argv[1].upper())", "score.py")
    first, second = blocks_of(ROOT / "docs/api.md", "python")
    script = f"{first}\nclient, replays = Client(), ['a', 'b']\n{second}"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=live.folder, env=live.env)
    assert printed.decode().split() == ["succeeded", "trained", "a", "0", "A", "b", "0", "B"]
