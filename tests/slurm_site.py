"""Slurm's commands, installed beside a live server."""

import shlex
import subprocess
import textwrap

from tests.live import PATIENCE, eventually

CLUSTER = """
{kind: NodeType, name: box, cpu: 16, memory: 64Gi, gpu: 4, gpu_model: A100}
---
{kind: Nodes, names: local, labels: {fabric: ib, nvlink: "true"}}
---
{kind: Settings, share_account: true}
"""


class Site:
    def __init__(self, live):
        self.live, self.commands = live, live.folder / "slurm bin"
        live.cli("slurm", "install", self.commands)
        self.folder = live.folder
        self.env = live.env | {"PATH": f"{self.commands}:{live.env['PATH']}"}

    def run(self, line, code=0, env=None, **options):
        """A line of words, and not of a shell."""
        words = shlex.split(line) if isinstance(line, str) else list(map(str, line))
        options = {"input": "", "cwd": self.folder, "env": self.env | (env or {})} | options
        ran = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, **options)
        assert ran.returncode == code, (ran.stdout, ran.stderr)
        assert "Traceback" not in ran.stderr
        return ran

    def out(self, line, **options):
        return self.run(line, **options).stdout

    def refusal(self, line, **options):
        return self.run(line, code=1, **options).stderr

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return self.folder / name

    def sbatch(self, script, options="", **more):
        """The id. The script is given without its first line."""
        self.write("job.sh", "#!/bin/bash\n" + textwrap.dedent(script).lstrip("\n"))
        return int(self.out(f"sbatch --parsable {options} job.sh", **more))

    def output(self, id_):
        file = self.folder / f"slurm-{id_}.out"
        return file.read_text() if file.exists() else ""

    def says(self, id_, text, times=1):
        def has_said():
            has_ended = self.live.client.job(id_)["finished_at"]
            found = self.output(id_).count(text) >= times
            assert found or not has_ended, self.story(id_)
            return found

        eventually(has_said)

    def lines_of(self, id_):
        """Its output, once it has succeeded."""
        assert self.live.finished(id_)["state"] == "succeeded", self.story(id_)
        return self.output(id_).splitlines()

    def story(self, id_):
        return self.output(id_), self.live.client.logs(id_), self.live.client.job(id_)["reason"]
