"""`sacctmgr`, as far as launchers ask it which accounts and QOS there are. It changes nothing."""

from tidecell.slurm import CLUSTER
from tidecell.slurm.api import Api
from tidecell.slurm.arguments import Grammar
from tidecell.slurm.jobs import own_account
from tidecell.slurm.tables import Field, print_accounts
from tidecell.specs.errors import InputError

Row = dict[str, str]

_GRAMMAR = Grammar(
    "sacctmgr [OPTIONS] show account|association|cluster|qos|user [format=FIELDS]",
    "s/associations h/help i/immediate n/noheader p/parsable P/parsable2 Q/quiet r/readonly",
)
_FORMATS = {
    "accounts": "Account",
    "associations": "Cluster,Account,User,Partition,QOS",
    "clusters": "Cluster",
    "qos": "Name",
    "users": "User,DefaultAccount",
}
_TITLES = ("Account", "Cluster", "DefaultAccount", "DefaultQOS", "Name", "Partition", "QOS", "User")
_FIELDS = [Field[Row](each, lambda row, each=each: row.get(each, ""), -10) for each in _TITLES]  # type: ignore[misc]


def main(arguments: list[str]) -> int:
    options, words = _GRAMMAR.parse(arguments, mixed=True)
    verb, entity, *rest = [*(word.lower() for word in words[:2]), "", ""][:2] + words[2:]
    entity = next((each for each in _FORMATS if entity and each.startswith(entity)), "")
    if verb not in ("list", "show") or not entity:
        raise InputError(
            f"Tidecell's sacctmgr only shows {', '.join(_FORMATS)}. An account is a tenant and a "
            "QOS a priority or a profile, which `tidecell apply` declares"
        )
    api = Api()
    terms = {
        key.lower(): value for key, _, value in (each.partition("=") for each in rest) if value
    }
    names = [
        each for each in rest if "=" not in each and each.lower() not in ("where", "withassoc")
    ]
    subject = {"accounts": "Account", "clusters": "Cluster", "qos": "Name"}.get(entity, "User")
    wanted = terms.pop("format", _FORMATS[entity]).split(",")
    with_accounts = "associations" in options or "withassoc" in map(str.lower, rest)
    rows = _rows(api, entity, with_accounts)
    for key, value in [*terms.items(), *([("name", ",".join(names))] if names else [])]:
        title = subject if key in ("name", "names") else key.removesuffix("s").title()
        if title not in _TITLES:
            raise InputError(f"the condition {key} is not supported by Tidecell")
        choices = value.replace(api.user["name"], own_account()) if title == "User" else value
        rows = [row for row in rows if row.get(title) in choices.split(",")]
    print_accounts(_FIELDS, wanted, rows, options)
    return 0


def _rows(api: Api, entity: str, with_accounts: bool) -> list[Row]:
    """Those of the caller, who may use their own tenant and all that are beneath it."""
    priorities = [f"P{level}" for level in range(int(api.user["max_priority"][1]), 4)]
    profiles = [each["name"] for each in api.items("/documents/Profile")]
    every_qos = list(dict.fromkeys(["normal", *priorities, *profiles]))
    if entity == "qos":
        return [{"Name": each} for each in every_qos]
    usual = api.user["tenant"] or "default"
    own = {"Cluster": CLUSTER, "User": own_account(), "DefaultAccount": usual}
    own |= {"QOS": ",".join(every_qos), "DefaultQOS": "normal"}
    if entity == "clusters" or (entity == "users" and not with_accounts):
        return [own]
    tenants = sorted({usual, *(each["name"] for each in api.items("/tenants"))} - {""})
    ends = [each.rpartition("/")[2] for each in tenants]
    accounts = dict.fromkeys([*tenants, *(each for each in ends if ends.count(each) == 1)])
    return [own | {"Account": each} for each in accounts]
