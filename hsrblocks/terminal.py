"""Escaping of untrusted text, such as file names and metadata, for display."""

import re

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates that represent undecodable bytes.
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTE_SURROGATE_OFFSET = 0xDC00  # Python decodes the invalid byte 0xNN of a file name to U+DCNN


def escape_control_characters(text: str, *, keep_newlines: bool = False) -> str:
    """Replace each control character and undecodable byte in `text` with its backslash escape sequence."""
    if keep_newlines:
        return "\n".join(map(escape_control_characters, text.split("\n")))
    return _CONTROL_CHARACTER_PATTERN.sub(_escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    byte = ord(match[0]) - _BYTE_SURROGATE_OFFSET
    return f"\\x{byte:02x}" if 0x80 <= byte <= 0xFF else match[0].encode("unicode_escape").decode()
