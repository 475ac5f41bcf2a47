from types import SimpleNamespace

from tests.dealing import Dealer

FOLDERS = ("ray/cluster", "e2e", "kubernetes", "server")
TESTS = [f"tests/{f}/test_{i}.py::test_{j}" for f in FOLDERS for i in range(6) for j in range(4)]


class Worker:
    shutting_down = False

    def __init__(self):
        self.gateway, self.given = SimpleNamespace(id=""), []
        self.send_runtest_some = self.given.extend

    def shutdown(self):
        self.shutting_down = True


def test_each_test_is_dealt_once_and_few_workers_start_a_cluster():
    options = SimpleNamespace(loadscopereorder=False)
    dealer = Dealer(SimpleNamespace(getvalue=lambda _: ["4*popen"], option=options))
    for worker in (workers := [Worker() for _ in range(4)]):
        dealer.add_node(worker)
        dealer.add_node_collection(worker, TESTS)
    dealer.schedule()
    for turn in range(len(TESTS)):
        for worker in workers:
            for index in worker.given[turn : turn + 1]:
                dealer.mark_test_complete(worker, index)
    assert sorted(index for each in workers for index in each.given) == list(range(len(TESTS)))
    folders = [[TESTS[index].split("/")[1] for index in each.given] for each in workers]
    assert [each[0] for each in folders] == ["kubernetes", "kubernetes", "ray", "e2e"]
    assert [each.count("kubernetes") for each in folders] == [12, 12, 0, 0]
    assert [each.count("ray") for each in folders] == [0, 0, 24, 0]
