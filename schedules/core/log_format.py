"""The text under which logs hold problems and configurations: `kind:name=value,...`.

Kinds, names and the defaults that are left out are the format. Each is written out where its
field is declared, so a class or an attribute can be renamed freely. To change one of them, raise
`FORMAT` and extend `log_migration`.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

FORMAT = 2
NEAR = "~"  # starts a configuration whose form is gone, and which stands for its nearest legal one
_NAME = "tirsched.log"


def logged(name: str, default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field. Its default is never written, so a new field changes no stored record."""
    return dataclasses.field(default=default, metadata={_NAME: name})


@functools.cache
def fields_of(record_type: type) -> dict[str, dataclasses.Field[Any]]:
    fields = dataclasses.fields(record_type)
    return {field.metadata[_NAME]: field for field in fields if _NAME in field.metadata}


def text_of(kind: str, values: Mapping[str, object]) -> str:
    words = ((name, int(v) if isinstance(v, bool) else v) for name, v in sorted(values.items()))
    return f"{kind}:" + ",".join(f"{name}={value}" for name, value in words)


def encode(record: Any) -> str:
    """`record` is a problem or a configuration: a dataclass of `logged` fields, with a `kind`."""
    values = {
        name: value
        for name, field in fields_of(record.__class__).items()
        if (value := getattr(record, field.name)) != field.default
    }
    return text_of(record.kind, values)


def decode(text: str, config_types: Iterable[Any]) -> Any:
    """The configuration that `encode` wrote, or `None` if the text is none of these types."""
    kind, _, pairs = text.partition(":")
    try:
        config_type = {one.kind: one for one in config_types}[kind]
        words = dict(pair.split("=") for pair in pairs.split(","))
        values = {fields_of(config_type)[name].name: int(word) for name, word in words.items()}
        return config_type(**values) if min(values.values()) >= 0 else None
    except (KeyError, TypeError, ValueError):
        return None


def write_choices(choices: Mapping[str, str]) -> str:
    """Each record names its own format, since a folder may collect records from many releases."""
    return json.dumps({"format": FORMAT, "choices": choices}, separators=(",", ":"))
