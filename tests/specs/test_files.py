import gzip
import json
import re
from typing import get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

from tidecell.specs import Configuration, InputError
from tidecell.specs.files import KINDS, MAX_FILE_BYTES, parse_documents, read_documents
from tidecell.specs.reading.blanks import FREE_FORM

JOB = "kind: Job\nname: train\ncommand: python train.py\nresources:\n  gpu: 2\n"
TYPE = "kind: NodeType\nname: a\ncpu: 8\nmemory: 1Gi\ngpu: 4\n"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + JOB.encode(),
        JOB.replace("\n", "\r\n").encode(),
        f"---\n# A comment.\n{JOB}tenant:\n---\n".encode(),
        JOB.replace("Job", "job").encode(),
        JOB.encode("utf-16"),
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(JOB)
    (tmp_path / "saved.yml").write_bytes(saved)
    clean, other = read_documents([tmp_path]).jobs
    assert other == clean
    assert (clean.resources.gpu, clean.workdir) == (2, str(tmp_path))


def test_values_keep_the_digits_and_words_that_were_typed():
    text = JOB + "env: {SEED: 007, VERSION: 1.10, COUNTRY: no, AT: 1:30}\n"
    env = parse_documents(text).jobs[0].env
    assert env == {"SEED": "007", "VERSION": "1.10", "COUNTRY": "no", "AT": "1:30"}


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (JOB + "env: {A: null}", "f:6: env.A"),
        (JOB + "env:\n  A: x\n  B: ~", "f:8: env.B"),
        (JOB + "selector: {zone: }", "selector.zone"),
        (JOB + "  custom: {ssd: }", "resources.custom.ssd"),
        (JOB + "  gpu_model: [A100, ~]", "resources.gpu_model.1"),
        (JOB + "volumes: {/data: }", "volumes./data"),
        (JOB + "runtime_env: {env_vars: {A: }}", "runtime_env.env_vars.A"),
        (JOB + "pod: {spec: {nodeSelector: {zone: }}}", "pod.spec.nodeSelector.zone"),
        (JOB + "pod: {metadata: {labels: {a: null}}}", "pod.metadata.labels.a"),
        ("kind: Job\nname: a\nroles: {a: {}, b: }", "roles.b"),
        ("kind: Job\nname: a\nroles: {a: {env: {A: }}}", "roles.a.env.A"),
        ("kind: Nodes\nnames: [a, null]", "names.1"),
        ("kind: Nodes\nnames: a\nlabels: {zone: }", "labels.zone"),
        ("kind: Prices\ngpu: {a100: }", "gpu.a100"),
        ("kind: Profile\nname: p\ndefaults: {env: {A: }}", "defaults.env.A"),
    ],
)
def test_a_null_with_no_default_is_refused(text, place):
    with pytest.raises(InputError, match=re.escape(f"{place}: it has no value")):
        parse_documents(text, "f")


def test_a_field_with_no_value_takes_its_default_unless_it_is_unknown():
    roles = "roles: {env: {command: , env: {A: '', B: '~'}}}"
    [job] = parse_documents(f"kind: Job\nname: a\n{roles}\npod: {{metadata: {{uid: }}}}").jobs
    assert (job.roles["env"].env, job.pod) == ({"A": "", "B": "~"}, {"metadata": {}})
    with pytest.raises(InputError, match="f:7: unknown key 'DEBUG'"):
        parse_documents(JOB + "env:\nDEBUG:\n", "f")


def test_every_mapping_with_keys_of_the_users_own_is_known_as_one():
    def types_in(annotation):
        return [annotation, *(each for inner in get_args(annotation) for each in types_in(inner))]

    models, mappings = list(KINDS.values()), set()
    for model in models:
        for name, field in model.model_fields.items():
            types = types_in(field.annotation)
            mappings |= {name for each in types if get_origin(each) is dict}
            models += [t for t in types if isinstance(t, type(BaseModel)) and t not in models]
    assert mappings - FREE_FORM == {"services", "defaults", "pod", "runtime_env"}


@pytest.mark.parametrize(
    "data",
    [
        {"kind": "Job", "name": "a", "env": {"A": None}},
        {"kind": "Job", "name": "a", "selector": {"zone": None}},
        {"kind": "Job", "name": "a", "resources": {"gpu_model": ["A100", None]}},
        {"kind": "Job", "name": "a", "resources": {"custom": {"ssd": None}}},
        {"kind": "Nodes", "names": ["a", None]},
        {"kind": "Profile", "name": "p", "defaults": {"env": {"A": None}}},
    ],
)
def test_the_api_refuses_such_a_null_too(data):
    with pytest.raises(ValidationError):
        KINDS[data["kind"]].model_validate_json(json.dumps(data))


def test_what_only_yaml_1_2_allows_is_read():
    [job] = parse_documents("kind: Job\nname: a\ncommand: &a.b [serve, --bind, :80]").jobs
    assert job.command == ("serve", "--bind", ":80")


def test_anchors_share_values_between_roles():
    text = "kind: Job\nname: rl\nroles:\n  a: &base {replicas: 2}\n  b: {<<: *base, leader: true}\n"
    roles = parse_documents(text).jobs[0].roles
    assert [(role.replicas.high, role.leader) for role in roles.values()] == [(2, False), (2, True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "  memroy: 1Gi\n", "f:6: resources: unknown key 'memroy'; did you mean 'memory'?"),
        (JOB + "replicas: 8..2\n", "f:6: replicas: '8..2' runs backwards"),
        (JOB.replace("2", "1.5"), "f:5: resources.gpu: 1.5 is neither a whole number"),
        (JOB + JOB, "f:6: key 'kind' is given twice; is a --- missing"),
        (JOB.replace("  gpu", "\tgpu"), "f:5: not valid YAML: there is a tab"),
        (JOB + "---\nkind: Tennant\n", "f:7: unknown kind 'Tennant'; did you mean 'Tenant'?"),
        ("kind: Tenant\n", "f:1: 'name' is required"),
        (TYPE + "levels: {numa: 3}\n", "f:1: level 'numa': 4 GPUs do not split into 3s"),
        (TYPE + "levels: {numa: [[0, 1], [1, 2]]}\n", "must list each of the 4 GPUs once"),
        (f"```yaml\n{JOB}```\n", "f:1: not valid YAML: remove the ``` lines"),
        (JOB.replace("name: ", "name:\xa0"), "f:2: not valid YAML: there is a no-break space"),
        (JOB.replace("  gpu", "\xa0\xa0gpu"), "f:5: there is a no-break space"),
        (JOB.replace("kind", "Kind"), "f:1: 'kind' is required, and keys are in small letters"),
        (JOB + "pool: \x1b[0m\n", "f:6: not valid YAML: there is a control character"),
        (JOB + 'pool: "\\UFFFFFFFF"\n', "f: not valid YAML"),
        ("%YAML 1.9\n---\n" + JOB, "f: not valid YAML"),
        ("- a\n- b\n", "f:1: a document is a mapping"),
        ("# nothing\n", "f: there are no documents"),
        ("a: " + "[" * 30 + "]" * 30, "f:1: it nests deeper than 20"),
    ],
)
def test_a_fault_is_told_with_its_line(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_documents(text, "f")


def test_a_file_that_cannot_be_read_names_the_cause(tmp_path):
    contents = {
        "latin.yaml": (f"{JOB}# café\n".encode("cp1252"), ":6: .*save it as UTF-8"),
        "huge.yaml.gz": (gzip.compress(b" " * (MAX_FILE_BYTES + 1)), "larger than 8 MiB"),
        "cut.yaml.gz": (gzip.compress(JOB.encode())[:-9], "ended before"),
        "huge.yaml": (b" " * (MAX_FILE_BYTES + 1), "larger than 8 MiB"),
    }
    for name, (data, cause) in contents.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_documents([tmp_path / name])
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        read_documents([tmp_path / "absent.yaml"])


def test_a_fault_between_documents_is_placed_at_the_one_to_change():
    documents = parse_documents(f"{TYPE}---\nkind: Nodes\nnames: n1\ntype: b\n", "f")
    with pytest.raises(InputError) as refusal:
        Configuration().applying(documents.declarations)
    assert str(documents.locate(refusal.value)).startswith("f:7: there is no NodeType 'b'")


@pytest.mark.parametrize("kind", ["Job", "Service"])
@pytest.mark.parametrize("key", ["gpu", "gpus"])
def test_a_resource_at_the_top_of_a_document_is_sent_to_its_place(kind, key):
    with pytest.raises(InputError, match="did you mean 'gpu', under resources"):
        parse_documents(f"kind: {kind}\nname: a\n{key}: 1\n")


def test_a_roles_key_at_the_top_of_a_job_is_sent_to_its_place():
    with pytest.raises(InputError, match="only a role has that, under roles; 'retries'"):
        parse_documents("kind: Job\nname: a\non_failure: restart\n")


def aliases(leaf, levels):
    tens = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels + 1))
    return "\n".join([f"a0: &a0 {leaf}", *tens])


PAST_LIMITS = {
    "over 1,000,000 values": aliases("x", 9),
    "over 1,000,000 lines and commas": f"a: [{'a,' * 1_000_001}]",
    "over 32 MiB of text": aliases("x" * 10_000, 4),
    "nests deeper than 20": "a: &a [*a]",
    "deeper than 20 levels": "- " * 100_000,
    "at most 1,000,000 nodes and jobs": "---\nkind: Nodes\nnames: n[1-100000]\n" * 11,
    "1,000,000 nodes and jobs": "---\nkind: Job\nname: a\narray: 100000\n" * 11,
    "from 1 to 100,000 replicas": JOB + "replicas: 100001",
    "at most 100,000 replicas": "kind: Job\nname: a\nroles: {a: {replicas: 100000}, b: {}}",
    "from 1 to 100,000 jobs": JOB + "array: 0..100000",
    "roles: there are at most 32": "kind: Job\nname: a\nroles:\n"
    + "".join(f" r{n}: {{}}\n" for n in range(33)),
}


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_a_file_past_a_limit_is_refused(message):
    with pytest.raises(InputError, match=message):
        parse_documents(PAST_LIMITS[message])


@given(
    st.dictionaries(
        st.from_regex("[A-Z]{1,3}", fullmatch=True),
        st.text(st.characters(min_codepoint=1, max_codepoint=0xD7FF)),
    )
)
def test_quoted_text_comes_through_unchanged(env):
    assert parse_documents(f"{JOB}env: {json.dumps(env)}").jobs[0].env == env


PIECES = [
    JOB,
    TYPE,
    *"\n\t[]{},'\"|>?#%\\\x85",
    "---\n",
    ": ",
    "- ",
    "&a ",
    "*a",
    "<<",
    "!!set ",
    "!x ",
    "  ",
]
VALUES = st.recursive(
    st.sampled_from(
        [None, "", "a", "0", "-1", "1e99", "nan", "2..1", "1Gi", "~x", "2027-01-08", "a[1-2]"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["a", "gpu", "cell", "replicas", "resources", "<<"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@st.composite
def odd_documents(draw):
    kind = draw(st.sampled_from(sorted(KINDS)))
    keys = st.sampled_from(sorted(KINDS[kind].model_fields))
    return json.dumps(
        {"name": "a"} | draw(st.dictionaries(keys, VALUES, max_size=3)) | {"kind": kind}
    )


@settings(max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | odd_documents())
def test_any_text_is_refused_by_name_or_read_into_documents_that_can_be_stored(text):
    try:
        documents = parse_documents(text, "f").items
    except InputError as error:
        documents, refusal = [], str(error)
    assert documents or refusal.startswith("f:")
    for each in documents:
        assert type(each).model_validate_json(each.model_dump_json()) == each
