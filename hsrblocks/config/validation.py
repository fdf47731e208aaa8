"""Validation of configuration values with pydantic, with errors that name the source and the key path."""

import functools
import inspect
import operator
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hsrblocks.errors import InputError, make_unknown_name_error

MAX_VALUE_REPR_CHARS = 200


class Options(BaseModel):
    """Frozen pydantic model that rejects unknown keys, and booleans in fields of another type."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, protected_namespaces=())

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, raising an `InputError` that names `source` and the key path if one is invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise make_validation_error(error, source) from None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise make_unknown_name_error("key", key, cls.model_fields)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_yaml_scalar(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        _reject_yaml_boolean(value, field.annotation)
        if value is None and field.default == "":  # YAML parses an empty value as null
            return ""
        return value


def make_validation_error(error: ValidationError, source: object) -> InputError:
    """Convert the first failure in `error` to an `InputError` of the form `source: key.path: problem`.

    Args:
        error: The exception that pydantic raised.
        source: Origin of the values, such as a path or a CLI flag. An empty string is omitted.

    Returns:
        The error for the caller to raise.
    """
    key_path = ".".join(map(str, error.errors()[0]["loc"]))
    return InputError(_join_message(str(source), key_path, _describe_failure(error)))


def validate_value(value: Any, annotation: Any, key_path: str) -> Any:
    """Return `value` converted to the type `annotation`, or raise an `InputError` that names `key_path`.

    The conversion also parses numbers such as `1e-4`, which YAML loads as strings.
    """
    if annotation is inspect.Parameter.empty:
        return value
    _reject_yaml_boolean(value, annotation, key_path)
    try:
        return _convert_value(value, annotation)
    except ValidationError as error:
        if get_origin(annotation) is Literal and isinstance(value, str):
            raise make_unknown_name_error("value", value, map(str, get_args(annotation)), key_path) from None
        raise InputError(_join_message(key_path, _describe_failure(error))) from None


def _reject_yaml_boolean(value: Any, annotation: Any, key_path: str = "") -> None:
    """Raise if `value` is or contains a boolean where `annotation` allows none. pydantic would coerce it to 1 or 0."""
    booleans = list(_iterate_booleans(value))
    if not booleans:
        return
    try:
        converted = _convert_value(value, annotation)
    except ValidationError:
        if not isinstance(value, bool):
            return  # the caller's own validation reports the invalid item
        converted = None
    for keys, boolean in booleans:
        try:
            item = functools.reduce(operator.getitem, keys, converted)
        except (TypeError, LookupError):
            continue  # inside a nested model, which validates its own fields
        if not isinstance(item, bool):
            problem = (
                f"expected {_describe_type(type(item) if keys else annotation)}, got the boolean {boolean} "
                "(YAML parses yes, no, on and off as booleans)"
            )
            item_path = ".".join(map(str, (key_path, *keys) if key_path else keys))
            raise InputError(_join_message(item_path, problem))


def _iterate_booleans(value: Any, keys: tuple = ()) -> Iterator[tuple[tuple, bool]]:
    """Yield each boolean in `value`, with the keys and indices that lead to it through nested containers."""
    if isinstance(value, bool):
        yield keys, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iterate_booleans(item, (*keys, key))


def _convert_value(value: Any, annotation: Any) -> Any:
    (converted,) = _get_type_adapter(annotation).validate_python((value,))
    return converted


@functools.cache
def _get_type_adapter(annotation: Any) -> TypeAdapter:
    # The type is wrapped in a tuple because TypeAdapter rejects `config` for a type that has its own.
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def _describe_failure(error: ValidationError) -> str:
    failure = error.errors()[0]
    if failure["type"] == "value_error":  # raised by a validator, whose message is complete
        return str(failure["ctx"]["error"])
    if failure["type"] in ("missing", "json_invalid"):  # the input is the enclosing mapping or the whole document
        return failure["msg"]
    actual = repr(failure["input"])
    if len(actual) > MAX_VALUE_REPR_CHARS:
        actual = f"{actual[:MAX_VALUE_REPR_CHARS]}..."
    return f"{failure['msg']}, got {actual}"


def _describe_type(annotation: Any) -> str:
    """Name `annotation` for an error message, such as `float or null`."""
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin is Annotated:
        return _describe_type(members[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, members))
    if origin is Literal:
        return " or ".join(map(repr, members))
    if annotation is NoneType:
        return "null"
    base = origin or annotation
    if inspect.isclass(base) and issubclass(base, Mapping | BaseModel):
        return "mapping"
    return "list" if base is tuple else getattr(base, "__name__", str(base))


def _join_message(*parts: str) -> str:
    return ": ".join(part for part in parts if part)
