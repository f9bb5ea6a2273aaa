"""Recognises secrets, so that they stay out of what is written, logged or uploaded."""

import re

SECRET_KEYS = (
    "access_key",
    "secret_key",
    "connection_string",
    "credential",
    "registry_auth",
    "secrets",
)
"""The keys of an experiment file whose values are secret."""

_SECRET_NAME = re.compile(
    r"token(?!iz)(?!_path)|key|secret|pass|credential|connection_string", re.I
)
_COUNT_NAME = re.compile(
    r"(^|_)(max|min|num|n|limit|length|len|count|size|budget|per|total|tokens|passes)(_|$)", re.I
)
_SPECIAL_TOKEN_NAME = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|stop)_tokens?(_ids?)?$", re.I)
_SWITCHES = ("0", "1", "true", "false")
_SECRETS_IN_TEXT = {
    "a Hugging Face token": re.compile(rb"\bhf_[A-Za-z0-9]{30,}"),
    "an AWS key": re.compile(rb"\bAKIA[A-Z0-9]{16}\b"),
    "a GitHub token": re.compile(rb"\bgh[pousr]_[A-Za-z0-9]{36}"),
    "an API key": re.compile(rb"\bsk-[A-Za-z0-9_-]{32,}"),
    "a private key": re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----"),
}
_SECRET_FILE_NAME = re.compile(
    r"\.env(\.(?!example|sample).*)?|\.netrc|\.git-credentials|credentials"
)


def secret_variable(item: object) -> str | None:
    """Return an environment variable's name if its value looks like a secret, and else None.

    `item` is the text `NAME=value`, or a Kubernetes pod's mapping `{name, value}`.
    """
    if isinstance(item, dict):
        item = f"{item.get('name')}={item['value']}" if "value" in item else ""
    name, equals, value = str(item).partition("=")
    has_login = re.search(r"://[^/]*@", value)
    is_secret = has_login or (_SECRET_NAME.search(name) and not _is_harmless(name, value))
    return name if equals and is_secret else None


def _is_harmless(name: str, value: str) -> bool:
    """Return whether a variable that is named like a secret holds a path, a count or a switch."""
    if name.endswith(("_FILE", "_PATH", "_CREDENTIALS")) and value.startswith("/"):
        return True
    # Do not take a password for a count or a switch, since it may be all digits.
    if re.search("password|passwd|secret", name, re.I):
        return False
    is_count = _COUNT_NAME.search(name) and re.fullmatch(r"-?\d{1,12}", value)
    return bool(is_count or _SPECIAL_TOKEN_NAME.search(name) or value.lower() in _SWITCHES)


def secret_in_file(name: str, content: bytes) -> str | None:
    """Return the kind of secret, such as "an AWS key", that a file's content or name suggests.

    `name` is the file's name without its folder. Return None if nothing suggests a secret.
    """
    for kind, pattern in _SECRETS_IN_TEXT.items():
        if pattern.search(content):
            return kind
    return "credentials, by its name" if _SECRET_FILE_NAME.fullmatch(name) else None
