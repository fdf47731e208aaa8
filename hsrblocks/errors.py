"""Exceptions for errors that the user can correct. The CLI prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class HsrblocksError(Exception):
    """Base class of the exceptions that this library defines.

    Examples:
        >>> from hsrblocks import create_model
        >>> from hsrblocks.errors import HsrblocksError
        >>> try:
        ...     create_model("hsrmanba_x4")
        ... except HsrblocksError as error:
        ...     print(error)
        unknown model 'hsrmanba_x4'. Did you mean 'hsrmamba_x4'?
    """


class InputError(HsrblocksError, ValueError):
    """Raised for an invalid name, argument value or input file.

    Examples:
        >>> from hsrblocks import load_model
        >>> load_model("missing.safetensors")
        Traceback (most recent call last):
        hsrblocks.errors.InputError: missing.safetensors: no such checkpoint
    """


class ShapeError(InputError):
    """Raised when a tensor's shape violates a shape contract.

    Examples:
        >>> import torch
        >>> from hsrblocks import HFSE
        >>> HFSE(48)(torch.zeros(1, 3, 8, 8))
        Traceback (most recent call last):
        hsrblocks.errors.ShapeError: HFSE expects ...
    """


class UnknownNameError(InputError):
    """Raised when a name is not among the valid choices. The attribute `name` is the rejected name."""

    def __init__(self, message: str, name: object = None) -> None:
        super().__init__(message)
        self.name = name


class UnavailableError(HsrblocksError, RuntimeError):
    """Raised when an operation is unsupported by the installed packages or by the device.

    Examples:
        >>> from hsrblocks.errors import import_optional
        >>> import_optional("not_installed", "onnx")
        Traceback (most recent call last):
        hsrblocks.errors.UnavailableError: this feature requires the 'onnx' extra ...
    """


def find_closest_name(name: object, choices: Iterable[str]) -> str | None:
    """Return the choice most similar to the lowercased `name`, or None if no choice is similar."""
    matches = difflib.get_close_matches(str(name).lower(), list(choices), n=1, cutoff=0.5)
    return matches[0] if matches else None


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str], key_path: str = "") -> UnknownNameError:
    """Create the error for an unknown name. It suggests the closest of `choices`, or else lists them all.

    Args:
        kind: What the name identifies, such as `"model"` or `"key"`.
        name: The rejected name.
        choices: The valid names.
        key_path: Where the name was given, such as `"spec.yaml: low.mixer"`. It prefixes the message.
    """
    choices = sorted(choices)
    closest = find_closest_name(name, choices)
    hint = f"Choose from: {', '.join(choices)}." if closest is None else f"Did you mean {closest!r}?"
    prefix = f"{key_path}: " if key_path else ""
    return UnknownNameError(f"{prefix}unknown {kind} {name!r}. {hint}", name)


def import_optional(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise an `UnavailableError` that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"this feature requires the {extra!r} extra ({error}). "
            f"In the hsrblocks checkout, run: pip install '.[{extra}]'"
        ) from error
