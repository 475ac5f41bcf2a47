"""Tidecell in a process of its own, with the permissions of the shipped service account."""

from tests.live import Live


class Server(Live):
    _log_mode = "a"  # All that its servers print is checked.

    def __init__(self, folder, plane):
        super().__init__(folder)
        self.arguments = ["--backend", "kubernetes", "--kubeconfig", plane.account, "--port", 0]

    def up(self, *files):
        return self.start(*self.arguments, "--state", self.state, *files)

    def alerts(self, code):
        """The message of each, so far."""
        reasons = (each["reason"] for each in self.client.decisions())
        return [each["message"] for each in reasons if each and each["code"] == code]

    def gpus_in_use(self):
        return sum(each["gpu_seated"] + each["gpu_lent"] for each in self.client.nodes())
