"""A container of a pod, run as a plain process.

Nothing is mounted. Each volume is a folder, whose path replaces its mount path in the command and
the variables.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil


def expand(text, variables):
    """`$(NAME)` is a variable, if there is one of that name, and `$$` is a dollar."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[1] is None else variables.get(found[1], found[0]),
        text,
    )


def field(pod, path):
    if found := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path):
        return pod["metadata"].get(found[1], {}).get(found[2], "")
    part, name = path.split(".")
    return pod[part][name]


class Container:
    def __init__(self, plane, pod, folder, name="main"):
        self.lines = []  # Each with the time at which it was written.
        self.ended = threading.Event()
        self._entered = []
        self._plane, self._pod, self._folder = plane, pod, folder
        every = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        [spec] = (each for each in every if each["name"] == name)
        self._tells_output = spec.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        volumes = {each["name"]: each for each in pod["spec"].get("volumes", ())}
        self._mounts = {
            each["mountPath"]: self._fill(volumes[each["name"]]) / each.get("subPath", "")
            for each in spec.get("volumeMounts", ())
        }
        for mount in self._mounts.values():
            mount.mkdir(parents=True, exist_ok=True)
        variables = {}
        for each in spec.get("env", ()):
            variables[each["name"]] = self._value(each, variables)
        command = [
            expand(each, variables) for each in spec.get("command", []) + spec.get("args", [])
        ]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
        self._env = {"PATH": path} | {k: self._mapped(value) for k, value in variables.items()}
        self._hook = spec.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command")
        self._process = subprocess.Popen(
            [self._mapped(each) for each in command],
            env=self._env,
            cwd=self._mounts.get(spec.get("workingDir"), folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def enter(self, command, stdin, stdout, stderr):
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr, "bufsize": 0}
        self._entered.append(subprocess.Popen(command, env=self._env, cwd=self._folder, **streams))
        return self._entered[-1]

    def wait(self):
        """Its exit code. As in a container, all that it started ends with it."""
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        os.killpg(self._process.pid, signal.SIGKILL)
        for each in [each for each in self._entered if each.poll() is None]:
            with suppress(psutil.Error):
                root = psutil.Process(each.pid)
                for process in [root, *root.children(recursive=True)]:
                    process.kill()
        self._reader.join()
        self.ended.set()
        with self._process:
            code = self._process.wait()
        return code if code >= 0 else 128 - code

    def last_words(self):
        """The message in its status, if it has failed."""
        output = b"".join(line for _, line in self.lines[-80:])[-2048:]
        return output.decode(errors="replace") if self._tells_output else ""

    def stop(self, grace):
        """Its preStop hook runs first, and counts against the grace."""
        kill_at = time.monotonic() + grace
        if self._hook and grace and not self.ended.is_set():
            with subprocess.Popen(self._hook, env=self._env, stdout=subprocess.DEVNULL) as hook:
                while hook.poll() is None and time.monotonic() < kill_at:
                    if self.ended.wait(0.02):
                        break
                hook.kill()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self.ended.is_set():
                with suppress(ProcessLookupError):
                    os.kill(self._process.pid, number)
            self.ended.wait(max(0, kill_at - time.monotonic()))

    def _read(self):
        for line in self._process.stdout:
            self.lines.append((datetime.now(UTC), line))

    def _value(self, variable, earlier):
        source = variable.get("valueFrom", {})
        if reference := source.get("fieldRef"):
            return field(self._pod, reference["fieldPath"])
        if reference := source.get("secretKeyRef"):
            return self._data("secrets", reference["name"])[reference["key"]]
        return expand(variable.get("value", ""), earlier)

    def _data(self, kind, name):
        namespace = self._pod["metadata"]["namespace"]
        data = self._plane.get(f"/api/v1/namespaces/{namespace}/{kind}/{name}")["data"]
        return {k: b64decode(v).decode() for k, v in data.items()} if kind == "secrets" else data

    def _fill(self, volume):
        """Claims and host paths outlast the pod, though never at the host's real path."""
        place, files = Path(self._pod["metadata"]["uid"], volume["name"]), {}
        if source := volume.get("persistentVolumeClaim"):
            claims = (
                f"/api/v1/namespaces/{self._pod['metadata']['namespace']}/persistentvolumeclaims"
            )
            name = self._plane.get(f"{claims}/{source['claimName']}")["spec"]["volumeName"]
            place = Path("claims", source["claimName"])
            volume = self._plane.get(f"/api/v1/persistentvolumes/{name}")["spec"]
        if source := volume.get("hostPath"):
            place = Path(self._pod["spec"]["nodeName"], source["path"].lstrip("/"))
        elif source := volume.get("secret"):
            files = self._data("secrets", source["secretName"])
        elif source := volume.get("configMap"):
            files = self._data("configmaps", source["name"])
        elif source := volume.get("downwardAPI"):
            files = {
                i["path"]: field(self._pod, i["fieldRef"]["fieldPath"]) for i in source["items"]
            }
        (self._folder / place).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self._folder / place / name).write_text(text)
        return self._folder / place

    def _mapped(self, text):
        if not self._mounts:
            return text
        paths = "|".join(map(re.escape, sorted(self._mounts, key=len, reverse=True)))
        return re.sub(rf"(?<![\w/.-])({paths})(?![\w.-])", lambda m: str(self._mounts[m[1]]), text)
