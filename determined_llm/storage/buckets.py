"""Makes Arrow's clients for S3, GCS and Azure, with the credentials of the job or the machine.

A "scheme" is the start of a URL: `s3`, `gs` or `az`. A setting comes from the experiment's
`checkpoint_storage` if that section describes the same kind of storage, and otherwise from the
environment.
"""

import contextlib
import datetime
import functools
import os
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from determined_llm.utils.errors import UserError

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}
"""The scheme for each `type` of Determined's checkpoint storage that is object storage."""
_CREDENTIAL_VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_LOGIN_FILES = {
    "s3": "~/.aws/credentials",
    "gs": "~/.config/gcloud/application_default_credentials.json",
}

_settings_by_scheme: dict[str, Mapping[str, Any]] = {}
_needs_named_credentials = False


def use_checkpoint_storage(config: Mapping[str, Any]) -> None:
    """Use the address and keys of an experiment's `checkpoint_storage` for all buckets of its kind.

    `config` is the experiment config. The settings apply to this process, until the next call.
    """
    _settings_by_scheme.clear()
    settings = config.get("checkpoint_storage")
    if not isinstance(settings, Mapping):
        return
    if scheme := SCHEMES.get(str(settings.get("type"))):
        _settings_by_scheme[scheme] = settings


@contextlib.contextmanager
def with_named_credentials_only() -> Iterator[None]:
    """Within the block, refuse to contact storage for which no credentials are configured.

    Credentials count if they are in `checkpoint_storage`, in an environment variable or in the
    cloud's login file. Without any, `client` raises `UserError`. Use this to check a cluster's job
    from a machine that may have no access to the job's buckets.
    """
    global _needs_named_credentials
    _needs_named_credentials = True
    try:
        yield
    finally:
        _needs_named_credentials = False


def is_out_of_reach(name: str) -> bool:
    """Return whether `name` is a bucket's URL that `with_named_credentials_only` now rules out.

    Outside a `with_named_credentials_only` block, the result is always False. No request is made.
    """
    scheme, separator, _ = name.partition("://")
    if not (_needs_named_credentials and separator and scheme in _CREDENTIAL_VARIABLES):
        return False
    settings = _settings_by_scheme.get(scheme, {})
    has_key = any(key in settings for key in ("access_key", "connection_string", "credential"))
    has_login = scheme in _LOGIN_FILES and Path(_LOGIN_FILES[scheme]).expanduser().is_file()
    return not (has_key or has_login or _variable(*_CREDENTIAL_VARIABLES[scheme]))


def server_of(scheme: str) -> str:
    """Return a string that identifies the scheme's server, or "" for the default server.

    It distinguishes two servers that have a bucket of the same name.
    """
    options = _options(scheme)
    names = ("endpoint_override", "account_name", "blob_storage_authority")
    return " ".join(str(options[name]) for name in names if name in options)


def client(scheme: str, bucket: str) -> "FileSystem":
    """Return this process's client for a bucket.

    Raise `UserError` if `is_out_of_reach` is true for the bucket's URL.
    """
    url = f"{scheme}://{bucket}"
    if is_out_of_reach(url):
        variable = _CREDENTIAL_VARIABLES[scheme][0]
        raise UserError(f"{url} cannot be checked from here. Set {variable}.")
    return _connect(os.getpid(), scheme, bucket, **_options(scheme))


def _options(scheme: str) -> dict[str, object]:
    """Return the arguments for Arrow's client, without those that are not set."""
    read_options = {"s3": _s3_options, "gs": _gcs_options, "az": _azure_options}[scheme]
    options = read_options(_settings_by_scheme.get(scheme, {}))
    return {name: value for name, value in options.items() if value}


@functools.cache
def _connect(process: int, kind: str, bucket: str, /, **options: Any) -> "FileSystem":
    """Make a client. `process` keys the cache, so a forked child shares no connection."""
    from pyarrow import fs

    if kind == "gs":
        return fs.GcsFileSystem(**options)
    if kind == "az":
        return fs.AzureFileSystem(**options)
    # Look up the bucket's region, since Arrow, unlike boto, does not follow a redirect to it.
    if "endpoint_override" not in options:
        with contextlib.suppress(OSError):
            options["region"] = fs.resolve_s3_region(bucket)
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=5)
    options = {"region": "us-east-1", "connect_timeout": 10, "request_timeout": 60} | options
    return fs.S3FileSystem(retry_strategy=retries, **options)


def _variable(*names: str) -> str | None:
    """Return the value of the first of these environment variables that is set and not empty."""
    return next(filter(None, map(os.environ.get, names)), None)


def _s3_options(settings: Mapping[str, Any]) -> dict[str, object]:
    endpoint = settings.get("endpoint_url") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    return {
        "access_key": settings.get("access_key"),
        "secret_key": settings.get("secret_key"),
        "endpoint_override": endpoint and endpoint.rstrip("/"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
        "tls_ca_file_path": _variable("AWS_CA_BUNDLE"),
    }


def _gcs_options(settings: Mapping[str, Any]) -> dict[str, object]:
    options: dict[str, object] = {"retry_time_limit": datetime.timedelta(minutes=1)}
    if emulator := _variable("STORAGE_EMULATOR_HOST"):
        scheme, _, host = emulator.rpartition("://")
        options |= {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
    return options


def _azure_options(settings: Mapping[str, Any]) -> dict[str, object]:
    connection = settings.get("connection_string") or _variable("AZURE_STORAGE_CONNECTION_STRING")
    fields = {}
    for item in (connection or "").split(";"):
        name, _, value = item.partition("=")
        fields[name] = value
    address = urllib.parse.urlsplit(settings.get("account_url") or fields.get("BlobEndpoint", ""))
    account = (
        fields.get("AccountName")
        or address.netloc.partition(".")[0]
        or _variable("AZURE_STORAGE_ACCOUNT_NAME")
    )
    if not account:
        raise UserError(
            "az:// names no storage account. Set AZURE_STORAGE_CONNECTION_STRING, or "
            "AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY."
        )
    secret = (
        settings.get("credential")
        or address.query
        or fields.get("AccountKey")
        or fields.get("SharedAccessSignature")
        or _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN")
        or ""
    )
    is_sas_token = "sig=" in secret
    domain = fields.get("EndpointSuffix", "core.windows.net")
    authority = address.netloc or f"{account}.blob.{domain}"
    # Strip the account from the host name, because Arrow adds it again. Arrow builds ACCOUNT.HOST
    # if the authority begins with a dot, and HOST/ACCOUNT otherwise.
    if authority.startswith(f"{account}."):
        authority = authority.removeprefix(account)
    return {
        "account_name": account,
        "account_key": None if is_sas_token else secret,
        "sas_token": f"?{secret.removeprefix('?')}" if is_sas_token else None,
        "blob_storage_authority": authority,
        "dfs_storage_authority": authority.replace(".blob.", ".dfs."),
        "blob_storage_scheme": address.scheme,
        "dfs_storage_scheme": address.scheme,
    }
