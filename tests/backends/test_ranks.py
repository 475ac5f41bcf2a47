from tidecell.backends.environment import variables_of
from tidecell.backends.ranks import Rendezvous
from tidecell.messages.actions import Launch
from tidecell.specs import Job

ADDRESSES = {"main": ["m:1", "m:2"], "actor": ["a:1", "a:2"], "learner": ["l:7"]}


def given(role="main", replica=0, gpus=(), meeting=None, submitters=(), **fields):
    job = Job(name="j", command="x", **fields)
    launch = Launch("1.1", 1, job, role, replica, "n", gpus, 0, 0, 0, None, {role: ["n"]})
    return variables_of(launch, dict(submitters), ADDRESSES, meeting)


def test_ranks_run_across_roles_with_the_leader_first():
    roles = {"actor": {"replicas": 2}, "learner": {"leader": True}}
    found = given("actor", 1, roles=roles)
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK")
    assert [found[name] for name in names] == ["2", "3", "l", "7", "0"]


def test_a_replica_with_several_gpus_numbers_its_own_processes():
    found = given(replicas=2, gpus=(0, 1), env={"MASTER_PORT": "9"})
    assert ("LOCAL_RANK" in found, found["PET_NPROC_PER_NODE"], found["MASTER_PORT"]) == (
        False,
        "2",
        "9",
    )


def test_a_lone_replica_has_no_rank_even_if_its_submitter_had():
    found = given(submitters={"RANK": "3", "PET_NNODES": "4", "TIDECELL_JOB_ID": "7"})
    assert not found.keys() & {"RANK", "WORLD_SIZE", "PET_NNODES"}


def test_only_an_elastic_job_that_names_torchrun_gets_a_rendezvous_unasked():
    def needs(command, **fields):
        return Job(name="j", command=command, **{"replicas": "1..3"} | fields).needs_rendezvous

    assert needs("uv run torchrun x.py")
    assert needs(["python", "-m", "torch.distributed.run", "x.py"])
    assert needs("./train.sh", rendezvous=True)
    assert not needs("./train.sh")
    assert not needs("torchrun x.py", replicas=3)
    assert given(replicas="1..3", meeting=Rendezvous("r:1", "me"))["PET_NNODES"] == "1:3"
