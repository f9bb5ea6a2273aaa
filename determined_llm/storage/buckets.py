"""Arrow's clients for S3, GCS and Azure, with the credentials that the job or the machine names."""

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
"""By the `type` of a checkpoint storage."""
_NAMED_BY = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_LOGINS = {
    "s3": "~/.aws/credentials",
    "gs": "~/.config/gcloud/application_default_credentials.json",
}

_storage: dict[str, Mapping[str, Any]] = {}
_needs_named_credentials = False


def use_checkpoint_storage(config: Mapping[str, Any]) -> None:
    """An experiment's address and keys for checkpoints serve other buckets of that kind too."""
    settings = config.get("checkpoint_storage")
    _storage.clear()
    if isinstance(settings, Mapping) and (scheme := SCHEMES.get(str(settings.get("type")))):
        _storage[scheme] = settings


@contextlib.contextmanager
def with_named_credentials_only() -> Iterator[None]:
    """For checking a cluster's job from a machine that may have no access to its buckets."""
    global _needs_named_credentials
    _needs_named_credentials = True
    try:
        yield
    finally:
        _needs_named_credentials = False


def is_out_of_reach(name: str) -> bool:
    scheme, is_url, _ = name.partition("://")
    if not (_needs_named_credentials and is_url and scheme in _NAMED_BY):
        return False
    keys = _storage.get(scheme, {}).keys() & {"access_key", "connection_string", "credential"}
    has_login = scheme in _LOGINS and Path(_LOGINS[scheme]).expanduser().is_file()
    return not (keys or has_login or any(map(os.environ.get, _NAMED_BY[scheme])))


def server_of(scheme: str) -> str:
    """What tells two servers apart that have a bucket of the same name."""
    options = _options(scheme)
    names = ("endpoint_override", "account_name", "blob_storage_authority")
    return " ".join(str(options[name]) for name in names if name in options)


def client(scheme: str, bucket: str) -> "FileSystem":
    if is_out_of_reach(url := f"{scheme}://{bucket}"):
        raise UserError(f"{url} cannot be checked from here. Set {_NAMED_BY[scheme][0]}.")
    return _connect(os.getpid(), scheme, bucket, **_options(scheme))


def _options(scheme: str) -> dict[str, object]:
    read = {"s3": _s3_options, "gs": _gcs_options, "az": _azure_options}[scheme]
    return {name: value for name, value in read(_storage.get(scheme, {})).items() if value}


@functools.cache
def _connect(process: int, kind: str, bucket: str, /, **options: Any) -> "FileSystem":
    """One for each process, since a forked child must not share its parent's connections."""
    from pyarrow import fs

    if kind == "gs":
        return fs.GcsFileSystem(**options)
    if kind == "az":
        return fs.AzureFileSystem(**options)
    if "endpoint_override" not in options:  # Unlike boto, Arrow follows no redirect to a region.
        with contextlib.suppress(OSError):
            options["region"] = fs.resolve_s3_region(bucket)
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=5)
    options = {"region": "us-east-1", "connect_timeout": 10, "request_timeout": 60} | options
    return fs.S3FileSystem(retry_strategy=retries, **options)


def _variable(*names: str) -> str | None:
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
    text = settings.get("connection_string") or _variable("AZURE_STORAGE_CONNECTION_STRING") or ""
    fields = dict(item.partition("=")[::2] for item in text.split(";"))
    address = urllib.parse.urlsplit(settings.get("account_url") or fields.get("BlobEndpoint", ""))
    account = fields.get("AccountName") or address.netloc.partition(".")[0]
    account = account or _variable("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise UserError(
            "az:// names no storage account. Set AZURE_STORAGE_CONNECTION_STRING, or "
            "AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY."
        )
    secret = settings.get("credential") or address.query or fields.get("AccountKey")
    secret = secret or fields.get("SharedAccessSignature")
    secret = secret or _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN") or ""
    # Arrow puts the account before an authority that begins with a dot, and else after it.
    authority = (
        address.netloc or f"{account}.blob.{fields.get('EndpointSuffix', 'core.windows.net')}"
    )
    if authority.startswith(f"{account}."):
        authority = authority.removeprefix(account)
    return {
        "account_name": account,
        "account_key": "sig=" not in secret and secret,
        "sas_token": "sig=" in secret and f"?{secret.removeprefix('?')}",
        "blob_storage_authority": authority,
        "dfs_storage_authority": authority.replace(".blob.", ".dfs."),
        "blob_storage_scheme": address.scheme,
        "dfs_storage_scheme": address.scheme,
    }
