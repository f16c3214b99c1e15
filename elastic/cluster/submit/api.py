"""Ray's Jobs REST API. Ray's own client sets no timeouts, so a silent head would hang it for good."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel

from elastic.cluster.adapter.jobs import token_headers
from elastic.cluster.submit.package import ENTRYPOINT, Package
from elastic.errors import ConfigError, TrainingFailedError

_TIMEOUTS = (5, 30)
_UPLOAD_TIMEOUTS = (60, 300)
_RUN_KEY = "elastic.run"


class HeadUnreachableError(TrainingFailedError):
    """The head did not answer. The job may be running all the same."""


class JobState(BaseModel):
    status: str
    message: str | None = None
    error_type: str | None = None
    driver_exit_code: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


class JobsApi:
    def __init__(self, address: str) -> None:
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        try:
            url = urlsplit(self.address)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.username:
                raise ValueError
        except ValueError:
            raise ConfigError(
                "--address must be the URL of the cluster's dashboard, such as http://127.0.0.1:8265"
            ) from None

    def check(self) -> None:
        if "ray_version" not in self._json(self._request("GET", "version")):
            raise HeadUnreachableError(f"what answers at {self.address} is not a Ray dashboard")

    def state(self, job: str) -> JobState | None:
        """None if the head says that it knows no such job."""
        reply = self._request("GET", f"jobs/{job}", allow=404)
        if reply.status_code == 404:
            self.check()  # A gateway with no head behind it says 404 too.
            return None
        return JobState.model_validate(self._json(reply))

    def logs(self, job: str) -> str:
        return str(self._json(self._request("GET", f"jobs/{job}/logs"))["logs"])

    def live_job_of(self, run: str) -> str | None:
        for job in self._json(self._request("GET", "jobs/")):
            if (job.get("metadata") or {}).get(_RUN_KEY) == run and not JobState(**job).has_ended:
                return str(job["submission_id"])
        return None

    def submit(self, job: str, run: str, package: Package, runtime_env: Mapping[str, Any]) -> None:
        """Safe to repeat: Ray takes each id once."""
        route = f"packages/gcs/{package.name}"
        if self._request("GET", route, allow=404).status_code == 404:
            self._request("PUT", route, data=package.archive, timeout=_UPLOAD_TIMEOUTS)
        body = {
            "entrypoint": ENTRYPOINT,
            "submission_id": job,
            "runtime_env": {**runtime_env, "working_dir": f"gcs://{package.name}"},
            "metadata": {_RUN_KEY: run},
        }
        reply = self._request("POST", "jobs/", json=body, allow=400)
        if not reply.ok and self.state(job) is None:
            raise ConfigError(f"Ray refused the job: {_last_line(reply)}")

    def stop(self, job: str) -> None:
        self._request("POST", f"jobs/{job}/stop")

    def _request(self, method: str, route: str, allow: int = 200, **options: Any) -> requests.Response:
        options.setdefault("timeout", _TIMEOUTS)
        try:
            reply = requests.request(
                method, f"{self.address}/api/{route}", headers=token_headers(), **options
            )
        except requests.RequestException as error:
            raise HeadUnreachableError(f"no answer from {self.address} ({type(error).__name__})") from None
        if reply.status_code in (401, 403):
            raise ConfigError(
                f"{self.address} refused the token; put the cluster's in ~/.ray/auth_token, "
                "or set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH"
            )
        if not reply.ok and reply.status_code != allow:
            raise HeadUnreachableError(f"{self.address} answered {reply.status_code}: {_last_line(reply)}")
        return reply

    def _json(self, reply: requests.Response) -> Any:
        try:
            return reply.json()
        except ValueError:
            raise HeadUnreachableError(f"what answers at {self.address} is not a Ray dashboard") from None


def _last_line(reply: requests.Response) -> str:
    return reply.text.strip().rpartition("\n")[2][:300]
