import re
import shutil
import subprocess

from tests.live import output_in


def test_the_example_tells_its_whole_story(live, pytestconfig):
    example = shutil.copytree(pytestconfig.rootpath / "examples/game-studio", live.folder / "it")
    flags = ("--fake-gpus", 4, "--until-done", "--tear-down")
    server = live.spawn("up", example, *flags, stderr=subprocess.STDOUT)
    printed = server.communicate(timeout=600)[0]
    assert server.returncode == 0, printed
    assert "pretended GPUs" in printed
    assert "selfplay-bold (2) was stopped: its loan was called back" in printed
    story = "scales to 2 replicas: for event battle.*selfplay .1. shrank to 1 replica.*opponent"
    assert re.search(f"{story}.*scales to 1 replica.*opponent .[0-9]+. has stopped", printed, re.S)
    logs = b"".join(map(output_in, live.state.glob("jobs/*/log")))
    assert b"the veteran is still on spring, and a newcomer gets summer" in logs
    log = output_in(live.state / "jobs/2/log").decode()
    assert "resuming at game" in log
    losses = [float(share) for share in re.findall(r"loses +([0-9.]+)%", log)]
    assert losses[-1] < losses[0] / 3
