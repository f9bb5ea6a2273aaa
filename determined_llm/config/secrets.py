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
_NAME = re.compile(r"token(?!iz)(?!_path)|key|secret|pass|credential|connection_string", re.I)
_IN_TEXT = {
    "a Hugging Face token": re.compile(rb"\bhf_[A-Za-z0-9]{30,}"),
    "an AWS key": re.compile(rb"\bAKIA[A-Z0-9]{16}\b"),
    "a GitHub token": re.compile(rb"\bgh[pousr]_[A-Za-z0-9]{36}"),
    "an API key": re.compile(rb"\bsk-[A-Za-z0-9_-]{32,}"),
    "a private key": re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----"),
}
_FILE_NAME = re.compile(r"\.env(\.(?!example|sample).*)?|\.netrc|\.git-credentials|credentials")


def secret_variable(item: object) -> str | None:
    """The name in `NAME=value`, or in a pod's `{name, value}`, if it looks like a secret."""
    if isinstance(item, dict):
        item = f"{item.get('name')}={item['value']}" if "value" in item else ""
    name, equals, value = str(item).partition("=")
    has_login = re.search(r"://[^/]*@", value)
    names_a_file = name.endswith(("_FILE", "_PATH", "_CREDENTIALS")) and value.startswith("/")
    return name if equals and ((_NAME.search(name) and not names_a_file) or has_login) else None


def secret_in_file(name: str, content: bytes) -> str | None:
    found = next((kind for kind, pattern in _IN_TEXT.items() if pattern.search(content)), None)
    return found or ("credentials, by its name" if _FILE_NAME.fullmatch(name) else None)
