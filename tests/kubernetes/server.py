"""Tidecell in a process of its own, with the permissions of the shipped service account."""

from tests.live import Live, eventually


class Server(Live):
    def __init__(self, folder, plane):
        super().__init__(folder)
        self.arguments = ["--backend", "kubernetes", "--kubeconfig", plane.account, "--port", 0]

    def up(self, *files):
        (self.state / "url").unlink(missing_ok=True)
        with (self.folder / "up.log").open("a") as log:
            arguments = [*self.arguments, "--state", self.state, *files]
            self.server = self.spawn("up", *arguments, stdout=log, stderr=log)
        eventually(lambda: (self.state / "url").exists() or self.server.poll() is not None)
        assert self.server.poll() is None, self.printed()
        return self

    def alerts(self, code):
        """The message of each, so far."""
        reasons = (each["reason"] for each in self.client.decisions())
        return [each["message"] for each in reasons if each and each["code"] == code]

    def gpus_in_use(self):
        return sum(each["gpu_seated"] + each["gpu_lent"] for each in self.client.nodes())
