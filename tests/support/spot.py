"""A mock of the three clouds' metadata services, on loopback."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

MACHINE = "trainers_3"
_TOKEN = "session-token"


class MockMetadataService:
    """Like the real ones, it answers only requests that carry each cloud's header."""

    def __init__(self) -> None:
        self.deadline: int | None = None
        self.neighbour_has_notice = False
        self.next_answers: list[tuple[int, str]] = []
        """Given first, whatever is asked."""
        self._requests = 0
        self._asked = threading.Condition()
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                status, text = service._answer(self)
                self.send_response(status)
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

            do_PUT = do_GET

            def log_message(self, *arguments: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def give_notice(self, seconds: int = 120) -> int:
        self.deadline = int(time.time()) + seconds
        return self.deadline

    def await_requests(self, count: int) -> None:
        with self._asked:
            wanted = self._requests + count
            assert self._asked.wait_for(lambda: self._requests >= wanted, timeout=30), "nothing is polling"

    def _answer(self, request: BaseHTTPRequestHandler) -> tuple[int, str]:
        with self._asked:
            self._requests += 1
            self._asked.notify_all()
        if self.next_answers:
            return self.next_answers.pop(0)
        headers = request.headers
        match request.command, request.path.partition("?")[0]:
            case "PUT", "/latest/api/token" if "X-aws-ec2-metadata-token-ttl-seconds" in headers:
                return 200, _TOKEN
            case "GET", "/latest/meta-data/spot/instance-action" if (
                headers["X-aws-ec2-metadata-token"] == _TOKEN
            ):
                when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.deadline))
                return (
                    (200, json.dumps({"action": "terminate", "time": when})) if self.deadline else (404, "")
                )
            case "GET", "/computeMetadata/v1/instance/preempted" if headers["Metadata-Flavor"] == "Google":
                return 200, "TRUE" if self.deadline else "FALSE"
            case "GET", "/metadata/instance/compute/name" if headers["Metadata"] == "true":
                return 200, MACHINE
            case "GET", "/metadata/scheduledevents" if headers["Metadata"] == "true":
                return 200, json.dumps({"DocumentIncarnation": 1, "Events": self._azure_events()})
        return 401, "refused"

    def _azure_events(self) -> list[dict]:
        events = [("Freeze", MACHINE, time.time())]
        if self.neighbour_has_notice:
            events.append(("Preempt", f"{MACHINE}0", time.time()))
        if self.deadline:
            events.append(("Preempt", MACHINE, self.deadline))
        return [
            {"EventType": kind, "Resources": [machine], "NotBefore": formatdate(when, usegmt=True)}
            for kind, machine, when in events
        ]
