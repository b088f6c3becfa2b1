"""Recognises passwords, keys and tokens, so that hvdac never prints, stores or passes them on."""

import os
import re
from collections.abc import Iterator
from typing import Any

MASK = "***"
_SHORTEST = 8  # characters; a shorter value, such as that of `token: <pad>`, is taken for no key
# "token" also means a codec's code, so it counts only alone or after these words.
_NAME = (
    r"(?:[\w.-]*(?:password|passwd|secret|secret_key|api_?key|access_key|account_key|jwt"
    r"|connection_string|(?:hf|hub|api|auth|access|session|security|sas|tracking|bearer"
    r"|databricks|github)_token)|(?:[\w.-]*\.)?token)"
)
_IN_TEXT = (
    # `Path` turns an address's two slashes into one. A password may hold a slash or an @.
    re.compile(r"(\w:/{1,2}[^\s/:@]*:)(?!\d+/)\S+(?=@)"),
    re.compile(r"(\bhttps?:/{1,2})[^\s/:@]+(?=@)"),  # a token in place of the user
    re.compile(
        r"([?&][\w-]*(?:sig|signature|token|key|credential|password|secret)=)[^\s&'\"]+", re.I
    ),
    re.compile(rf"((?<![\w.-]){_NAME}['\"]?(?:=|: )['\"]?)[^\s,;}}'\"]{{{_SHORTEST},}}", re.I),
)


def masked(text: str) -> str:
    """Hides the secrets in addresses and in NAME=VALUE, and those that the environment holds."""
    for secret in _of_environment():
        text = text.replace(secret, MASK)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def holds_secret(key: str, value: Any) -> bool:
    """Tells whether a setting, or anything within it, is a secret."""
    if isinstance(value, dict):
        return any(holds_secret(f"{key}.{name}", inner) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return any(holds_secret(key, inner) for inner in value)
    return isinstance(value, str) and masked(f"{key}={value}") != f"{key}={value}"


def _of_environment() -> Iterator[str]:
    for name in os.environ:
        if re.fullmatch(_NAME, name, re.I) and len(value := os.environ[name]) >= 2 * _SHORTEST:
            yield value  # a shorter one may be a plain word, such as a folder's name
