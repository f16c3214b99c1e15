"""From a path or URI to the store that holds it."""

import os
import re
from functools import cache
from urllib.parse import parse_qsl, unquote

from elastic.errors import ConfigError
from elastic.runs.stores.base import Store
from elastic.runs.stores.local import LocalStore

_URI = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?P<path>[^?]*)(\?(?P<query>.*))?", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_OPTIONS = {"s3": ("endpoint_override", "scheme", "region"), "gs": ("endpoint_override", "scheme")}
_ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}
_NO_CREDENTIALS = (
    "Locations are recorded in the run, so give credentials in the environment "
    "(AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS) or by a role"
)
_LOCAL = LocalStore()


def resolve(location: str) -> tuple[Store, str]:
    """The store and the path in it. No message repeats the location, which might hold a secret."""
    if not location or "\0" in location:
        raise ConfigError("a storage location is empty or holds a NUL; give a folder, s3://... or gs://...")
    uri = _URI.fullmatch(location)
    if uri is None:
        return _LOCAL, os.path.abspath(os.path.expanduser(location))
    scheme = uri["scheme"].lower()
    if scheme == "file":
        path = unquote(location.partition("://")[2]).removeprefix("localhost")
        if not path.startswith("/"):
            raise ConfigError("a file:// location needs an absolute path, as in file:///mnt/runs")
        return _LOCAL, os.path.abspath(path)
    scheme = "gs" if scheme == "gcs" else scheme
    if scheme not in _OPTIONS:
        raise ConfigError(f"{scheme}:// is not a supported kind of storage; use a folder, s3:// or gs://")

    bucket, *keys = uri["path"].split("/")
    if "@" in bucket or ":" in bucket:
        raise ConfigError(f"a {scheme}:// location holds a credential or a port. {_NO_CREDENTIALS}")
    if not _BUCKET.fullmatch(bucket):
        raise ConfigError(f"a {scheme}:// location must begin with a bucket's name")
    if "." in keys or ".." in keys:
        raise ConfigError(f"a path in {scheme}://{bucket} may not hold '.' or '..'")
    options = dict(parse_qsl(uri["query"] or "", keep_blank_values=True))
    if not options.keys() <= set(_OPTIONS[scheme]) or "@" in options.get("endpoint_override", ""):
        raise ConfigError(
            f"after '?', {scheme}://{bucket} takes only {', '.join(_OPTIONS[scheme])}. {_NO_CREDENTIALS}"
        )
    store = _bucket_store(scheme, bucket, tuple(options.items()), _endpoint(scheme, options))
    return store, "/".join([bucket, *filter(None, keys)])


def _endpoint(scheme: str, options: dict[str, str]) -> str | None:
    given = [options.get("endpoint_override"), *map(os.environ.get, _ENDPOINT_VARIABLES[scheme])]
    endpoint = next(filter(None, given), None)
    if endpoint is None:
        return None
    return (endpoint if "://" in endpoint else f"{options.get('scheme', 'https')}://{endpoint}").rstrip("/")


@cache
def _bucket_store(
    scheme: str, bucket: str, options: tuple[tuple[str, str], ...], endpoint: str | None
) -> Store:
    if scheme == "s3":
        from elastic.runs.stores.s3 import S3Store

        return S3Store(bucket, dict(options), endpoint)
    from elastic.runs.stores.gcs import GcsStore

    return GcsStore(bucket, dict(options), endpoint)
