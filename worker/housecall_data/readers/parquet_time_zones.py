"""Read the time zones of a Parquet file's columns from the file's metadata.

Parquet stores a zoned timestamp in UTC. Writers such as pandas, Polars and R's arrow record the
zone in the metadata key `ARROW:schema`, as a FlatBuffers message. DuckDB ignores that key, and
Polars panics on a schema with a type that Polars does not support, such as a timestamp in the zone
+05:30. The fastparquet engine of pandas records the zone only in the key `pandas`, as JSON.
"""

import base64
import json
import struct
from collections.abc import Mapping

from housecall_data.readers.csv_dialect import normalize_column_name

_ARROW_SCHEMA_KEY = b"ARROW:schema"
_PANDAS_SCHEMA_KEY = b"pandas"

# Field numbers and a type code from Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER = 2
_SCHEMA_FIELDS = 1
_FIELD_TYPE_CODE = 2
_FIELD_TYPE = 3
_TIMESTAMP_TIME_ZONE = 1
_TIMESTAMP_TYPE_CODE = 10
_CONTINUATION_MARKER = b"\xff" * 4
_OFFSET_BYTES = 4


def find_time_zone(
    metadata: Mapping[bytes, bytes], column_index: int, column_name: str
) -> str | None:
    """Return the time zone of a column, or None. Raise ValueError if `metadata` is invalid."""
    if _ARROW_SCHEMA_KEY in metadata:
        return _parse_arrow_time_zone(metadata[_ARROW_SCHEMA_KEY], column_index)
    if _PANDAS_SCHEMA_KEY in metadata:
        return _parse_pandas_time_zone(metadata[_PANDAS_SCHEMA_KEY], column_name)
    return None


def _parse_pandas_time_zone(encoded_schema: bytes, column_name: str) -> str | None:
    try:
        for column in json.loads(encoded_schema)["columns"]:
            if normalize_column_name(str(column["name"])) == column_name:
                time_zone = (column["metadata"] or {}).get("timezone")
                return str(time_zone) if time_zone else None
    except KeyError, TypeError, AttributeError, RecursionError:
        raise ValueError("the pandas schema is invalid") from None
    return None


def _parse_arrow_time_zone(encoded_schema: bytes, column_index: int) -> str | None:
    # Skip the prefix: a continuation marker (newer writers only), and then the message's length.
    message = base64.b64decode(encoded_schema).removeprefix(_CONTINUATION_MARKER)[_OFFSET_BYTES:]

    def read_number(code: str, position: int) -> int:
        return int(struct.unpack_from(f"<{code}", message, position)[0])

    def follow_offset(position: int | None) -> int:
        if position is None:
            raise ValueError("the Arrow schema lacks a required field")
        return position + read_number("I", position)

    def find_field(table: int, field_number: int) -> int | None:
        """Return the position of a field of the table at position `table`, or None if absent."""
        vtable = table - read_number("i", table)
        entry_offset = 4 + 2 * field_number
        is_listed = entry_offset < read_number("H", vtable)
        field_offset = read_number("H", vtable + entry_offset) if is_listed else 0
        return table + field_offset if field_offset else None

    try:
        schema = follow_offset(find_field(follow_offset(0), _MESSAGE_HEADER))
        fields = follow_offset(find_field(schema, _SCHEMA_FIELDS))
        if column_index >= read_number("I", fields):
            raise ValueError("the Arrow schema has fewer columns than the file")
        field = follow_offset(fields + _OFFSET_BYTES * (1 + column_index))
        type_code = find_field(field, _FIELD_TYPE_CODE)
        if type_code is None or read_number("B", type_code) != _TIMESTAMP_TYPE_CODE:
            return None
        time_zone = find_field(follow_offset(find_field(field, _FIELD_TYPE)), _TIMESTAMP_TIME_ZONE)
        if time_zone is None:
            return None
        string = follow_offset(time_zone)
        return message[string + _OFFSET_BYTES :][: read_number("I", string)].decode()
    except struct.error:
        raise ValueError("the Arrow schema is truncated") from None
