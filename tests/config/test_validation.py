import re
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from hsrblocks.config.validation import Options, make_validation_error, validate_value
from hsrblocks.errors import InputError

YAML_HINT = "(YAML parses yes, no, on and off as booleans)"


class Run(BaseModel):
    psnr: float


class Results(BaseModel):
    runs: list[Run]


class InnerOptions(Options):
    ema: Annotated[float, Field(lt=1)] | None = None
    augment: bool = True


class OuterOptions(Options):
    inner: InnerOptions = InnerOptions()


def format_failure(document):
    with pytest.raises(ValidationError) as caught:
        Results.model_validate_json(document)
    return str(make_validation_error(caught.value, "results.json"))


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ('{"runs": [{"psnr": "high"}]}', r"runs\.0\.psnr: Input should be a valid number.*, got 'high'"),
        ('{"runs": [{"other": 1}]}', r"runs\.0\.psnr: Field required"),
        ('{"runs": ', r"Invalid JSON: EOF while parsing a value at line 1 column 9"),
        (f'{{"runs": "{"x" * 999}"}}', r"runs: Input should be a valid array, got 'x{199}\.\.\."),
    ],
    ids=["wrong_type", "missing_key", "invalid_json", "long_value"],
)
def test_make_validation_error_names_source_and_key_path(document, expected):
    assert re.fullmatch(rf"results\.json: {expected}", format_failure(document))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"inner": {"ema": True}}, "inner.ema: expected float or null, got the boolean True"),
        ({"inner": False}, "inner: expected mapping, got the boolean False"),
    ],
)
def test_options_reject_boolean_in_non_boolean_field(values, expected):
    with pytest.raises(InputError) as caught:
        OuterOptions.from_mapping(values, "a.yaml")
    assert str(caught.value) == f"a.yaml: {expected} {YAML_HINT}"


def test_options_accept_boolean_in_boolean_field():
    assert OuterOptions.from_mapping({"inner": {"augment": False}}, "a.yaml").inner.augment is False


@pytest.mark.parametrize(
    ("annotation", "type_name"),
    [(PositiveInt, "int"), (float | None, "float or null"), (Literal["a", "b"], "'a' or 'b'"), (dict, "mapping")],
)
def test_validate_value_rejects_boolean_for_other_types(annotation, type_name):
    with pytest.raises(InputError) as caught:
        validate_value(True, annotation, "width")
    assert str(caught.value) == f"width: expected {type_name}, got the boolean True {YAML_HINT}"


@pytest.mark.parametrize("annotation", [bool, bool | None, int | bool, Any])
def test_validate_value_accepts_boolean_where_annotation_allows_it(annotation):
    assert validate_value(True, annotation, "bias") is True


def test_validate_value_parses_scientific_notation():
    assert validate_value("1e-4", float, "lr") == 1e-4


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ({"l1": True}, dict[str, float], "key.l1: expected float, got the boolean True"),
        ([1, False], tuple[int, ...] | None, "key.1: expected int, got the boolean False"),
        ({"a": [[True]]}, dict[str, list[list[float]]], "key.a.0.0: expected float, got the boolean True"),
    ],
)
def test_validate_value_rejects_boolean_inside_container(value, annotation, expected):
    with pytest.raises(InputError) as caught:
        validate_value(value, annotation, "key")
    assert str(caught.value) == f"{expected} {YAML_HINT}"


@pytest.mark.parametrize("annotation", [dict, dict[str, Any], dict[str, list[bool]]])
def test_validate_value_accepts_boolean_inside_container_where_annotation_allows_it(annotation):
    assert validate_value({"flags": [True]}, annotation, "key")["flags"][0] is True


def test_options_reject_boolean_inside_container():
    class LossOptions(Options):
        loss: dict[str, float]

    with pytest.raises(InputError, match=r"^a\.yaml: loss: l1: expected float, got the boolean True"):
        LossOptions.from_mapping({"loss": {"l1": True}}, "a.yaml")
