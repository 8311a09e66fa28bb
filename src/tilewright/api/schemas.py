"""Mends a JSON schema where llguidance would refuse it, or would allow text that breaks it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.errors import InputError

Schema = dict[str, Any]

_VALUES = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
# Looking around, word boundaries, references to groups, and JavaScript's class of all characters.
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|(?<!\\)(\\\\)*\\[bBk1-9]|\[\^\]")
_FOURS = "(0[48]|[2468][048]|[13579][26])"
# llguidance's own dates have a year 0 and a 29 February in every year, and its minutes 61 seconds.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_TIME = "[0-9:]{6}[0-5]"
_STRICTER = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[0-9-]*[Tt]{_TIME}"}
_STRICTER |= {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab]" for version in range(1, 9)}
_ANY_STRING = "binary", "password", "path"  # formats of pydantic's, as the UUIDs above are


def enforceable(schema: Mapping[str, Any], is_strict: bool) -> Schema:
    """A copy. What cannot be enforced is refused if it is strict, and otherwise left out."""
    mended: Schema = json.loads(json.dumps(schema))
    for part in _parts(mended):
        if "const" in part or "enum" in part:
            json.loads(json.dumps([part.get("const"), part.get("enum")]), parse_int=_check_exact)
        _move_bounds_inward(part)
        _limit_min_properties(part, is_strict)
        if not is_strict and _UNSUPPORTED_PATTERN.search(str(part.get("pattern"))):
            del part["pattern"]
        _mend_format(part)
        _require_tag(part)
    return mended


def _parts(schema: Schema) -> Iterator[Schema]:
    """Itself and all within it, but no value or table of names that only looks like one."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            for keyword in [each for each in part if each not in _VALUES]:
                is_table = keyword in _BY_NAME and isinstance(part[keyword], dict)
                pending += part[keyword].values() if is_table else [part[keyword]]
            yield part


def _mend_format(part: Schema) -> None:
    if (format := str(part.get("format"))) in _ANY_STRING:
        del part["format"]
    elif format in _STRICTER and type(part.get("allOf", [])) is list:
        part.setdefault("allOf", []).append({"pattern": _STRICTER[format]})
        part["format"] = format.rstrip("12345678")


def _require_tag(part: Schema) -> None:
    """A tag that has a default is optional, and then llguidance cannot tell the cases apart."""
    match part:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list()}:
            if type(required := part.setdefault("required", [])) is list and tag not in required:
                required.append(tag)


def _move_bounds_inward(part: Schema) -> None:
    """llguidance rounds a bound to float64, and then to int64, which may take it outward."""
    is_integer = "integer" in str(part.get("type"))
    for name, inward in _BOUNDS.items():
        if not isinstance(bound := part.get(name), int | float):
            continue
        if type(bound) is int and abs(bound) > 2**53:
            part[name] = bound = bound + inward * (abs(bound) >> 50)
        if is_integer and bound * inward >= 2**63:
            raise InputError(f"a schema's {name} leaves no integer of 64 bits: use a string")
        if not is_integer and bound * inward <= -(2**63):
            part[name] = -inward * 10**18


def _limit_min_properties(part: Schema, is_strict: bool) -> None:
    """Nothing keeps a name from being repeated, so those that are not required count as one."""
    fewest, required = part.get("minProperties"), part.get("required", [])
    if isinstance(fewest, int) and isinstance(required, list) and fewest > len(required) + 1:
        if is_strict:
            raise InputError("minProperties cannot be enforced beyond one more than are required")
        del part["minProperties"]


def _check_exact(digits: str) -> None:
    if abs(int(digits)) > 2**53:  # llguidance would round it
        raise InputError(
            f"a schema's const or enum cannot hold {digits[:30]}: write it as a string"
        )
