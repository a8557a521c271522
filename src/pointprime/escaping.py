"""Escaping of users' text for display in a terminal."""

import re

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates that stand for
# the undecodable bytes of a file name.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would act on with its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
