"""Every public function and class documents its arguments and return value, and has a doctest."""

import doctest
import inspect
import pkgutil
import re
from collections.abc import Iterator

import pytest

import hsrblocks

griffe = pytest.importorskip("griffe")

NO_VALUE_ANNOTATIONS = (None, "None", Iterator[None])  # the last is a context manager that yields nothing


@pytest.fixture(scope="module")
def public_objects(pages):
    """The exported functions and classes and those that the site renders, including methods, by qualified name."""
    names = set(re.findall(r'<h\d id="(hsrblocks\.[\w.]+)"', "".join(pages.values())))
    names |= {f"{module.__name__}.{name}" for module in (hsrblocks, hsrblocks.ops) for name in module.__all__}
    objects = {}
    for name in sorted(names):
        parent_name, _, attribute = name.rpartition(".")
        value = getattr(pkgutil.resolve_name(parent_name), attribute, None)  # None for an instance attribute
        if inspect.isclass(value) or inspect.isroutine(value):
            objects[name] = value
    assert {"hsrblocks.HFSE", "hsrblocks.metrics.psnr", "hsrblocks.networks.Network.detail"} <= objects.keys()
    return objects


def parse_sections(value):
    """Return the Google-style sections of the object's own docstring, keyed by griffe's section kind."""
    sections = griffe.Docstring(value.__doc__ or "").parse("google", warnings=False)
    return {section.kind.value: section.value for section in sections}


def get_argument_names(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return set()
    return set(inspect.signature(value).parameters) - {"self"}


def is_method(name):
    return inspect.isclass(pkgutil.resolve_name(name.rpartition(".")[0]))


def test_public_docstrings_describe_every_argument(public_objects):
    mismatched_arguments = {}
    for name, value in public_objects.items():
        documented = {parameter.name.lstrip("*") for parameter in parse_sections(value).get("parameters", [])}
        if difference := documented ^ get_argument_names(value):
            mismatched_arguments[name] = difference
    assert mismatched_arguments == {}


def test_public_docstrings_describe_return_value(public_objects):
    undocumented_names = [
        name
        for name, value in public_objects.items()
        if inspect.isroutine(value)
        and inspect.signature(value).return_annotation not in NO_VALUE_ANNOTATIONS
        and not parse_sections(value).keys() & {"returns", "yields"}
    ]
    assert undocumented_names == []


def test_public_docstrings_have_doctest(public_objects):
    """Methods are exempt, because the example of their class covers them."""
    names_without_doctest = [
        name
        for name, value in public_objects.items()
        if not is_method(name) and not doctest.DocTestParser().get_examples(value.__doc__ or "")
    ]
    assert names_without_doctest == []
