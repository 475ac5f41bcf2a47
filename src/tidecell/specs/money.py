"""The documents that put a price on use, and a ceiling on a tenant's spending."""

from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from tidecell.specs.base import Name, Priority, Spec, matching
from tidecell.specs.errors import quote
from tidecell.specs.fields import Fraction
from tidecell.specs.times.dates import Moment

ANY_MODEL = "default"

_MOST = 10**15
_PLACES = 12


def _decimal(value: object, percent: bool = False) -> Decimal:
    text = str(value).strip()
    is_percent = percent and text.endswith("%")
    try:
        number = Decimal(text.removesuffix("%" * is_percent)) / (100 if is_percent else 1)
        if 0 <= number <= _MOST and number == round(number, _PLACES):
            return number
    except (InvalidOperation, ArithmeticError):
        pass
    example = "a factor such as 150% or 1.5" if percent else "an amount such as 2.50"
    raise ValueError(f"{quote(value)} is not {example}, with a point and no sign or separator")


def _factor(value: object) -> Decimal:
    if (factor := _decimal(value, percent=True)) > 10:
        raise ValueError(f"{quote(value)} is over ten times the price; a percentage needs its %")
    return factor


def _by_model(value: object) -> object:
    prices = value if isinstance(value, dict) else {ANY_MODEL: value}
    return {str(model).lower(): price for model, price in prices.items()}


_AS_TEXT = PlainSerializer(lambda number: f"{number:f}", return_type=str)
Money = Annotated[Decimal, BeforeValidator(lambda value: _decimal(value)), _AS_TEXT]
Factor = Annotated[Decimal, BeforeValidator(_factor), _AS_TEXT]
Currency = Annotated[str, AfterValidator(matching(r"[A-Za-z]{1,12}", "a currency such as USD"))]


class Prices(Spec):
    """What an hour costs, from `since` until the next such document's. Sizes count in Gi."""

    kind: Literal["Prices"] = "Prices"
    name: Name = "default"
    since: Moment = datetime(1970, 1, 1, tzinfo=UTC)
    currency: Currency = "USD"
    gpu: Annotated[dict[str, Money], BeforeValidator(_by_model)] = {}
    gpu_memory: Money = Decimal()
    cpu: Money = Decimal()
    memory: Money = Decimal()
    image: Money = Decimal()  # For each replica that runs in one.
    dataset_cache: Money = Decimal()
    traffic: Money = Decimal()  # For each Gi, and not by the hour.
    priority: dict[Priority, Factor] = {}
    loan: Factor = Decimal(1)


class Budget(Spec):
    """For a tenant and its descendants, in each calendar month."""

    monthly: Annotated[Money, Field(gt=0)]
    warn: Fraction = 0.8
    hold: bool = False  # Once it is spent, new P2 and P3 jobs wait.
