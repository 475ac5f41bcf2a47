"""Evaluating a device selector, with Kubernetes' functions for quantities and versions.

The runtime has no types of one's own. So a quantity or a version is a string of bytes in one
canonical form, which also makes `==` right for them.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from tidecell.backends.kubernetes.claims.objects import Attribute, PublishedDevice
from tidecell.backends.kubernetes.client.amounts import value_of

_QUANTITY, _VERSION = b"quantity ", b"semver "
_NUMBER = r"(0|[1-9][0-9]*)"
_SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?(\+[0-9A-Za-z.-]+)?")
_LOOSE_SEMVER = re.compile(r"v?([0-9]+)(?:\.([0-9]+))?(?:\.([0-9]+)([-+].*)?)?")
_DOMAINS = re.compile(r"""\[\s*['"]([^'"]+)['"]\s*\]""")


def evaluate(expression: str, driver: str, device: PublishedDevice) -> bool | str:
    """Whether it selects the device, or else why it fails."""
    if isinstance(program := _compiled(expression), str):
        return program
    try:
        result = program.eval(data={"device": _described(driver, device, [])})
        if result.type() == cel.Type.ERROR:
            # In Kubernetes a domain that a device lacks is empty, though it is not `in` the device.
            domains = _DOMAINS.findall(expression)
            result = program.eval(data={"device": _described(driver, device, domains)})
    except (RuntimeError, ValueError) as error:
        return _plainly(error)
    value = result.value()
    if result.type() == cel.Type.ERROR:
        return _plainly(value)
    return value if isinstance(value, bool) else "it is neither true nor false"


@lru_cache(maxsize=2**10)
def _compiled(expression: str) -> Any:
    try:
        return _environment().compile(expression)
    except RuntimeError as error:
        return _plainly(error)


def _plainly(error: object) -> str:
    first = str(error).partition("\n")[0]
    return re.sub(r"^([A-Z_]+: )+(<input>:\S+ )?| \(in container ''\)| \[[A-Z_]+\]$", "", first)


def _described(driver: str, device: PublishedDevice, domains: list[str]) -> dict[str, Any]:
    def by_domain(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {domain: {} for domain in domains}
        for key, value in values.items():
            domain, _, name = key.rpartition("/")
            found.setdefault(domain or driver, {})[name] = value
        return found

    return {
        "driver": driver,
        "attributes": by_domain({key: _value(each) for key, each in device.attributes.items()}),
        "capacity": by_domain({key: _quantity(v.value) for key, v in device.capacity.items()}),
        "allowMultipleAllocations": device.allow_multiple_allocations,
    }


def _value(attribute: Attribute) -> object:
    if attribute.version is not None:
        return _semver(attribute.version)
    stated = (attribute.number, attribute.truth, attribute.string)
    return next((each for each in stated if each is not None), None)


@lru_cache(maxsize=2**10)
def _quantity(text: str) -> bytes:
    value = value_of(text.removeprefix("-"))
    if value is None:
        raise ValueError(f"{text!r} is not a quantity")
    return _as_quantity(-value if text.startswith("-") else value)


def _as_quantity(value: Fraction) -> bytes:
    return _QUANTITY + str(value).encode()


def _amount(value: bytes | int) -> Fraction:
    if isinstance(value, int):
        return Fraction(value)
    if not value.startswith(_QUANTITY):
        raise ValueError("a quantity is needed")
    return Fraction(value.removeprefix(_QUANTITY).decode())


def _is_integer(value: bytes) -> bool:
    return _amount(value).denominator == 1 and -(2**63) <= _amount(value) < 2**63


def _integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("the quantity is not an integer")
    return int(_amount(value))


@lru_cache(maxsize=2**10)
def _semver(text: str, normalize: bool = False) -> bytes:
    if normalize and (loose := _LOOSE_SEMVER.fullmatch(text)):
        text = ".".join(str(int(loose[i] or 0)) for i in (1, 2, 3)) + (loose[4] or "")
    if not _SEMVER.fullmatch(text):
        raise ValueError(f"{text!r} is not a semantic version")
    return _VERSION + text.partition("+")[0].encode()


def _precedence(value: bytes) -> tuple[Any, ...]:
    if not (match := _SEMVER.fullmatch(value.removeprefix(_VERSION).decode())):
        raise ValueError("a version is needed")
    words = match[4].split(".") if match[4] else []
    prerelease = [(0, int(word), "") if word.isdecimal() else (1, 0, word) for word in words]
    return int(match[1]), int(match[2]), int(match[3]), not prerelease, prerelease


def _compare(one: bytes, other: bytes) -> int:
    key: Callable[[bytes], Any] = _precedence if one.startswith(_VERSION) else _amount
    return int(key(one) > key(other)) - int(key(one) < key(other))


def _parses(parse: Callable[..., bytes]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        with suppress(ValueError):
            return bool(parse(*arguments))
        return False

    return test


# Each has its name, its result, and the parameters of its overloads. A dot marks a method.
_FUNCTIONS: list[tuple[str, str, str, Callable[..., object]]] = [
    ("quantity", "BYTES", "STRING", _quantity),
    ("isQuantity", "BOOL", "STRING", _parses(_quantity)),
    ("semver", "BYTES", "STRING, STRING BOOL", _semver),
    ("isSemver", "BOOL", "STRING, STRING BOOL", _parses(_semver)),
    (".compareTo", "INT", "BYTES BYTES", _compare),
    (".isGreaterThan", "BOOL", "BYTES BYTES", lambda a, b: _compare(a, b) > 0),
    (".isLessThan", "BOOL", "BYTES BYTES", lambda a, b: _compare(a, b) < 0),
    (".add", "BYTES", "BYTES BYTES, BYTES INT", lambda a, b: _as_quantity(_amount(a) + _amount(b))),
    (".sub", "BYTES", "BYTES BYTES, BYTES INT", lambda a, b: _as_quantity(_amount(a) - _amount(b))),
    ("sign", "INT", "BYTES", lambda a: _compare(a, _quantity("0"))),
    (".isInteger", "BOOL", "BYTES", _is_integer),
    (".asInteger", "INT", "BYTES", _integer),
    (".asApproximateFloat", "DOUBLE", "BYTES", lambda a: float(_amount(a))),
    (".major", "INT", "BYTES", lambda a: _precedence(a)[0]),
    (".minor", "INT", "BYTES", lambda a: _precedence(a)[1]),
    (".patch", "INT", "BYTES", lambda a: _precedence(a)[2]),
]


@cache
def _environment() -> Any:
    functions = []
    for name, result, signatures, function in _FUNCTIONS:
        overloads = [
            cel.Overload(
                f"{name}({signature})",
                getattr(cel.Type, result),
                [getattr(cel.Type, each) for each in signature.split()],
                is_member=name.startswith("."),
                impl=function,
            )
            for signature in signatures.split(", ")
        ]
        functions.append(cel.FunctionDecl(name.removeprefix("."), overloads))
    extensions = [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    variables = {"device": cel.Type.DYN}
    return cel.NewEnv(variables=variables, extensions=extensions, functions=functions)
