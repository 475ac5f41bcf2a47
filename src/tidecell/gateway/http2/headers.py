"""Compressing headers as RFC 7541 says, and checking them as section 8 of RFC 9113 does.

Nearly every field of a call is one byte that points into a table. hpack's own `Decoder` and
`Encoder` take many times as long over such a field, so only their parts are used.
"""

import re

from h2.exceptions import DenialOfServiceError, ProtocolError
from hpack import HPACKDecodingError, NeverIndexedHeaderTuple
from hpack.hpack import decode_integer, encode_integer
from hpack.huffman_table import decode_huffman
from hpack.table import HeaderTable, table_entry_size

Field = tuple[bytes, bytes]
Headers = list[Field]

LARGEST_HEADERS = 2**16

# The first bits of a field say which of these it is.
_INDEXED, _TO_INDEX, _TABLE_SIZE, _NEVER_INDEXED = 0x80, 0x40, 0x20, 0x10
_HUFFMAN = 0x80
# Callers share a replica's table, where one could guess at another's secret. Deadlines vary.
_NOT_TO_INDEX = frozenset({b"authorization", b"cookie", b"set-cookie", b"grpc-timeout"})

_NAME = re.compile(rb":?[!-9;-@\[-~]+")  # Printable, with no capital and no later colon.
_VALUE = re.compile(rb"[^\0\r\n]*")
_SPACES = b" \t"
_OF_HTTP_1 = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)
_OF_A_REQUEST = frozenset({b":method", b":scheme", b":path", b":authority"})


class Decoder:
    """One direction of a connection. After an HPACKDecodingError it is of no more use."""

    def __init__(self) -> None:
        self._table = HeaderTable()
        self._has_seen_odd_field = False

    def decode(self, block: bytes) -> Headers:
        """Raises HPACKDecodingError, or ProtocolError once the table has had the whole block."""
        headers: Headers = []
        at = size = 0
        while at < len(block):
            first = block[at]
            if _INDEXED <= first < 0xFF:
                field, at = self._table.get_by_index(first - _INDEXED), at + 1
            elif first & _INDEXED:
                index, at = _integer(block, at, 7)
                field = self._table.get_by_index(index)
            elif first & _TO_INDEX:
                field, at = self._literal(block, at, 6)
                self._table.add(*field)
            elif first & _TABLE_SIZE:
                table_size, at = _integer(block, at, 5)
                if size or table_size > HeaderTable.DEFAULT_SIZE:
                    raise HPACKDecodingError("the table cannot be resized so")
                self._table.maxsize = table_size
                continue
            else:
                field, at = self._literal(block, at, 4)
                if first & _NEVER_INDEXED:
                    field = NeverIndexedHeaderTuple(*field)
            if (size := size + table_entry_size(*field)) <= LARGEST_HEADERS:
                headers.append(field)
        if size > LARGEST_HEADERS:
            raise DenialOfServiceError("the headers are too large")
        return list(map(_checked, headers)) if self._has_seen_odd_field else headers

    def _literal(self, block: bytes, at: int, bits: int) -> tuple[Field, int]:
        """Until a field is odd, each is checked only here, however often the table supplies it."""
        index, at = _integer(block, at, bits)
        name, at = (self._table.get_by_index(index)[0], at) if index else _string(block, at)
        value, at = _string(block, at)
        if _fault_in(name, value) or value != value.strip(_SPACES):
            self._has_seen_odd_field = True
        return (name, value), at


class Encoder:
    """It remembers only the newest fields of the other end's table, which cannot have left it."""

    def __init__(self) -> None:
        self._numbers: dict[Field, int] = {}  # In the order in which they entered the table.
        self._table_size = self._room = HeaderTable.DEFAULT_SIZE
        self._is_resized = False

    def resize_table(self, size: int) -> None:
        self._table_size = self._room = min(size, HeaderTable.DEFAULT_SIZE)
        self._numbers.clear()
        self._is_resized = True

    def encode(self, headers: Headers) -> bytes:
        block, numbers = bytearray(), self._numbers
        if self._is_resized:
            # The other end may have passed through a smaller size, and none is below 0.
            block += _prefixed(_TABLE_SIZE, 0, 5) + _prefixed(_TABLE_SIZE, self._table_size, 5)
            self._is_resized = False
        for field in headers:
            if (number := numbers.get(field)) is None or type(field) is NeverIndexedHeaderTuple:
                block += self._literal(field)
            elif (index := HeaderTable.STATIC_TABLE_LENGTH + len(numbers) - number) < 0x7F:
                block.append(_INDEXED | index)
            else:
                block += _prefixed(_INDEXED, index, 7)
        return bytes(block)

    def _literal(self, field: Field) -> bytes:
        name, value = field
        size = table_entry_size(name, value)
        is_secret = name in _NOT_TO_INDEX or type(field) is NeverIndexedHeaderTuple
        kind = _NEVER_INDEXED if is_secret or size > self._table_size else _TO_INDEX
        if kind == _TO_INDEX:
            if size > self._room:
                self._numbers.clear()
                self._room = self._table_size
            self._numbers[field] = len(self._numbers)
            self._room -= size
        return bytes([kind]) + _counted(name) + _counted(value)


def check_request(headers: Headers) -> int | None:
    """Returns the length of its content, if it gives one. Raises ProtocolError."""
    pseudo, rest = _split(headers)
    is_whole = pseudo.get(b":method") and pseudo.get(b":scheme") and pseudo.get(b":path")
    if not (is_whole and pseudo.keys() <= _OF_A_REQUEST) or pseudo[b":method"] == b"CONNECT":
        raise ProtocolError("those are not a request's pseudo-headers")
    hosts = [value for name, value in rest if name == b"host"]
    authority = pseudo.get(b":authority", hosts[0] if hosts else None)
    if authority is None or hosts not in ([], [authority]):
        raise ProtocolError("a request must name one host")
    if not (lengths := {value for name, value in rest if name == b"content-length"}):
        return None
    if not re.fullmatch(rb"[0-9]{1,18}", length := b",".join(lengths)):
        raise ProtocolError("that is not one length")
    return int(length)


def check_response(headers: Headers) -> bytes:
    """Returns its status. Raises ProtocolError."""
    pseudo, _ = _split(headers)
    if len(pseudo) != 1 or b":status" not in pseudo:
        raise ProtocolError("those are not a response's pseudo-headers")
    return pseudo[b":status"]


def check_trailers(headers: Headers) -> None:
    """Raises ProtocolError."""
    if _split(headers)[0]:
        raise ProtocolError("trailers have no pseudo-headers")


def _split(headers: Headers) -> tuple[dict[bytes, bytes], Headers]:
    """The pseudo-headers, which must come first and once each, and the rest."""
    pseudo: dict[bytes, bytes] = {}
    for position, (name, value) in enumerate(headers):
        if name[:1] == b":":
            if position != len(pseudo) or name in pseudo:
                raise ProtocolError("a pseudo-header is out of place")
            pseudo[name] = value
        elif name in _OF_HTTP_1:
            raise ProtocolError("HTTP/2 has no headers about the connection")
    return pseudo, headers[len(pseudo) :]


def _fault_in(name: bytes, value: bytes) -> str | None:
    if not (_NAME.fullmatch(name) and _VALUE.fullmatch(value)):
        return "a header has a character that it may not have"
    if name == b"te" and value.lower() != b"trailers":
        return "`te` may only be `trailers`"
    return None


def _checked(field: Field) -> Field:
    # HTTP/2 forbids spaces around a value, but gRPC's libraries send them and allow this.
    stripped = field[0], field[1].strip(_SPACES)
    if fault := _fault_in(*stripped):
        raise ProtocolError(fault)
    return (
        NeverIndexedHeaderTuple(*stripped)
        if isinstance(field, NeverIndexedHeaderTuple)
        else stripped
    )


def _integer(block: bytes, at: int, bits: int) -> tuple[int, int]:
    """Its value, and where it ends. Six bytes hold any that is within the limits."""
    value, length = decode_integer(block[at : at + 6], bits)
    return value, at + length


def _string(block: bytes, at: int) -> tuple[bytes, int]:
    length, start = _integer(block, at, 7)
    if len(text := block[start : start + length]) < length:
        raise HPACKDecodingError("a header is cut short")
    # Decoding is slow, and a longer text is refused and too large for the table either way.
    is_coded = block[at] & _HUFFMAN and length <= LARGEST_HEADERS
    return decode_huffman(text) if is_coded else text, start + length


def _counted(text: bytes) -> bytearray:
    return encode_integer(len(text), 7) + text


def _prefixed(kind: int, value: int, bits: int) -> bytearray:
    encoded = encode_integer(value, bits)
    encoded[0] |= kind
    return encoded
