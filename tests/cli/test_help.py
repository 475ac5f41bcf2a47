import re
import shlex
import subprocess

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tests.test_docs import COMMANDS
from tidecell.cli import make_app


def test_no_help_names_a_python_type_or_is_wider_than_80_columns():
    app = make_app()
    for words in ((), *((name,) for name in get_command(app).commands), *COMMANDS):
        shown = CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "80"})
        assert (shown.exit_code, shown.output[:6]) == (0, "Usage:"), words
        assert not re.search(r"<\w|\b(str|int|bool|TEXT|INTEGER)\b|list\[|<=", shown.output), words
        assert max(map(len, shown.output.splitlines())) <= 80, words


def offered(live, line):
    """What bash itself gets from the script, for a Tab at the end of that line."""
    words = line.split(" ")
    script = f"""
        eval "$(tidecell completion bash)"
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        $(complete -p tidecell | grep -o '_tidecell[a-z_]*') tidecell
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], env=live.env, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tidecell desc", ["describe"]),
        ("tidecell get nodet", ["nodetypes"]),
        ("tidecell get jobs --stat", ["--state", "--status"]),
        ("tidecell get jobs --status unf", ["unfinished"]),
        ("tidecell logs -f tab", ["tabbed"]),
        ("tidecell describe pool ", ["default"]),
        ("tidecell cordon ", ["local"]),
    ],
)
def test_tab_completes_commands_options_and_names(shared, line, words):
    shared.submit("tabbed", array=2)
    assert offered(shared, line) == words


def test_tab_is_silent_with_no_server(live):
    assert offered(live, "tidecell logs ") == []
