"""Google Cloud Storage."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from pyarrow.fs import FileSystem, GcsFileSystem

from elastic.runs.stores.objects import ObjectStore

_ENDPOINT = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_TIMEOUTS = (5, 20)


class GcsStore(ObjectStore):
    """With an endpoint, the server is an emulator and is sent no credentials."""

    scheme = "gs"
    refusals = ("PERMISSION_DENIED", "HTTP 400", "HTTP 403", "HTTP 404", "default credentials were not found")

    def __init__(self, bucket: str, options: Mapping[str, str], endpoint: str | None) -> None:
        super().__init__(bucket, options)
        self._endpoint = endpoint

    def connect(self) -> FileSystem:
        from datetime import timedelta

        # Left alone, Arrow retries each request for a quarter of an hour.
        retry_time_limit = timedelta(seconds=5)
        if not self._endpoint:
            return GcsFileSystem(retry_time_limit=retry_time_limit)
        scheme, _, address = self._endpoint.partition("://")
        return GcsFileSystem(
            anonymous=True, scheme=scheme, endpoint_override=address, retry_time_limit=retry_time_limit
        )

    def create(self, path: str, data: bytes) -> bool:
        query = {"uploadType": "media", "name": self.key(path), "ifGenerationMatch": "0"}
        route = f"upload/storage/v1/b/{self.bucket}/o"
        return self._request("POST", route, unless=412, params=query, data=data)

    def delete(self, path: str) -> None:
        route = f"storage/v1/b/{self.bucket}/o/{quote(self.key(path), safe='')}"
        if not self._request("DELETE", route, unless=404):
            self._confirm_bucket()

    def _request(self, method: str, route: str, unless: int, **arguments: Any) -> bool:
        """True when it is done, and False when the answer is the status `unless`."""
        url = f"{self._endpoint or _ENDPOINT}/{route}"
        headers = {"Content-Type": "application/octet-stream"}
        reply = self.client(self._session).request(
            method, url, headers=headers, timeout=_TIMEOUTS, **arguments
        )
        if not reply.ok and reply.status_code != unless:
            raise OSError(f"HTTP {reply.status_code}: {reply.text[:300]}")
        return reply.ok

    def _session(self) -> Any:
        import google.auth
        import requests
        from google.auth.transport.requests import AuthorizedSession

        if self._endpoint:
            return requests.Session()
        return AuthorizedSession(google.auth.default(scopes=[_SCOPE])[0])
