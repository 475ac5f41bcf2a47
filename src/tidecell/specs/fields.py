"""Quantities as the fields of models."""

from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WithJsonSchema

from tidecell.specs.quantities import (
    Range,
    exact_size,
    parse_amount,
    parse_count,
    parse_fraction,
    parse_range,
    parse_rate,
    parse_seconds,
    parse_size,
)

_WRITTEN = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number", "minimum": 0}]})

Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(exact_size), _WRITTEN]
Rate = Annotated[int, BeforeValidator(parse_rate), PlainSerializer(lambda n: f"{n}bit"), _WRITTEN]
Seconds = Annotated[float, BeforeValidator(parse_seconds), _WRITTEN]
Amount = Annotated[float, BeforeValidator(parse_amount), _WRITTEN]
Count = Annotated[int, BeforeValidator(parse_count)]
Fraction = Annotated[float, BeforeValidator(lambda value: parse_fraction(value)), _WRITTEN]
Ratio = Annotated[  # Over 1 only as a percentage, since a bare 30 is surely meant as one.
    float,
    BeforeValidator(lambda value: parse_fraction(value, 1000)),
    PlainSerializer(lambda ratio: f"{ratio * 100:.10g}%"),
    _WRITTEN,
]
Span = Annotated[Range, PlainValidator(parse_range), PlainSerializer(lambda r: str(r)), _WRITTEN]
