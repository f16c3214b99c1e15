"""The files of the lease: a claim for each generation, and the heartbeat of its holder."""

import getpass
import os
import re
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from elastic.errors import DamagedRunError, StorageError
from elastic.runs.formats import Stored, UnixTime, parse
from elastic.runs.numbered import last_number, numbered
from elastic.runs.storage import Folder

_HEARTBEAT_BYTES = 512
_LONGEST_TROUBLE = 300


class Holder(Stored):
    """The process that claimed one generation of the lease."""

    generation: int
    host: str
    user: str
    pid: int = Field(lt=2**31)
    process_table: str | None
    """Two processes with the same value can see each other by pid."""
    process_start: str | None
    """Tells the holder from a later process with its pid."""
    job: str | None = None
    """The Ray job's submission id, where there is one."""
    takes_amendments: bool = False
    """It records those that are asked of it while it trains."""
    acquired: UnixTime = Field(default_factory=time.time)
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def this_process(cls, generation: int, takes_amendments: bool = False) -> "Holder":
        job = re.search(r'"job_submission_id": *"([^"]+)"', os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""))
        return cls(
            generation=generation,
            host=socket.gethostname(),
            user=_user(),
            pid=os.getpid(),
            process_table=_process_table(),
            process_start=_process_start(os.getpid()),
            job=job[1] if job else None,
            takes_amendments=takes_amendments,
        )

    def __str__(self) -> str:
        since = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.acquired))
        job = f", Ray job {self.job}" if self.job else ""
        return f"{self.user} on {self.host} (pid {self.pid}{job}) since {since}"

    def is_known_dead(self) -> bool:
        """True only where this process can see that the holder has gone."""
        if self.process_table is None or self.process_table != _process_table() or self.pid <= 0:
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            # Another user's process, which /proc may hide.
            return _process_start(self.pid) not in (None, self.process_start)
        return _process_start(self.pid) != self.process_start


class Renewal(Stored):
    count: int
    released: bool = False
    trouble: str = ""
    """Why the holder cannot write to the run, if it cannot."""
    time: UnixTime = Field(default_factory=time.time)


def newest_generation(run_folder: Folder, known: int = 0) -> int:
    """0 if the lease has never been claimed. We delete no claim, so this falls only if another does."""
    return last_number(run_folder / "lease", known)


def claim(run_folder: Folder, holder: Holder) -> bool:
    return run_folder.create(_claim_name(holder.generation), holder.to_bytes())


def read_holder(run_folder: Folder, generation: int) -> Holder | None:
    """None if the claim is damaged. Its name alone still fences earlier holders."""
    name = _claim_name(generation)
    try:
        return parse(Holder, run_folder.read(name), run_folder / name)
    except (FileNotFoundError, DamagedRunError):
        return None


def write_heartbeat(run_folder: Folder, generation: int, beat: Renewal) -> None:
    """A full disk takes no new file, but the old one can still be written over. The failure is raised."""
    name = _heartbeat_name(generation)
    try:
        # A sync could queue behind gigabytes of checkpoint, and make a live driver look dead.
        run_folder.write(name, beat.to_bytes().ljust(_HEARTBEAT_BYTES), durable=False)
    except StorageError as error:
        if root := run_folder.local_path:
            beat = beat.model_copy(update={"trouble": cause_of(error)})
            with suppress(OSError), open(os.open(root / name, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
                file.write(beat.to_bytes().ljust(_HEARTBEAT_BYTES))
        raise


def cause_of(error: StorageError) -> str:
    """Without the name of the file that met it, and short enough for a heartbeat."""
    return (str(error).partition(".json: ")[2] or str(error))[-_LONGEST_TROUBLE:]


def read_heartbeat(run_folder: Folder, generation: int) -> Renewal | None:
    name = _heartbeat_name(generation)
    try:
        return parse(Renewal, run_folder.read(name), run_folder / name)
    except (FileNotFoundError, DamagedRunError):
        return None


def _claim_name(generation: int) -> str:
    return f"lease/{numbered(generation)}"


def _heartbeat_name(generation: int) -> str:
    return f"lease/{generation:08d}.heartbeat.json"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def _process_table() -> str | None:
    """Host names repeat across containers and cloned images, so the kernel and namespace are named too."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _process_start(pid: int) -> str | None:
    """In ticks since boot, which no change of the clock moves. None for a process that has exited."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else fields[18].decode()
