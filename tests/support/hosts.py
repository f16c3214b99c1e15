"""Test hosts: each has network, process, mount and host-name namespaces of its own, and an SSH server.

The bridge between them lives in the first host's namespace and has no route out, so this machine's own
network is never changed or reached. Needs root, iproute2, OpenSSH and rsync.
"""

import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import psutil

from tests.support.staging import ROOT, eventually

USER, HOME, SHARED = "trainer", "/run/disk/home", "/run/shared"
ENVIRONMENT = {
    "TMPDIR": "/run/disk/tmp",
    "RAY_TMPDIR": "/run/disk/tmp",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20),
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    # With no index, pip finds every dependency in the environment that `_make_python` prepares.
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
NEEDED = ("ip", "unshare", "nsenter", "sshd", "ssh", "ssh-keygen", "rsync")

_BOOT = f"""
set -e
hostname "$1"
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mkdir /run/sshd /run/disk {SHARED}
mount --bind "$2/$1" /run/disk
mount --bind "$2/shared" {SHARED}
for file in passwd hosts resolv.conf; do [ ! -e /etc/$file ] || mount --bind "$2/$file" /etc/$file; done
[ ! -e "$2/hosts-$1" ] || mount --bind "$2/hosts-$1" /etc/hosts
ip link set lo up
echo booted
# The shell stays as process 1, to reap orphans.
"$3" -D -e -f "$2/sshd_config" 2>/run/disk/sshd.log
exit
"""


class Host:
    def __init__(self, name: str, folder: Path) -> None:
        self.home = folder / name / "home"
        (folder / name / "tmp").mkdir(parents=True, exist_ok=True)
        namespaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        command = ["unshare", *namespaces, "sh", "-c", _BOOT, "boot", name, folder, shutil.which("sshd")]
        self._owner = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self._owner.stdout.readline() == "booted\n"
        self.pid = psutil.Process(self._owner.pid).children()[0].pid

    def start(self, *command: object, **options) -> subprocess.Popen:
        """As its user would, in this checkout."""
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts", f"--wd={ROOT}"]
        environment = {**ENVIRONMENT, "HOME": HOME, "USER": USER, "PATH": path}
        return subprocess.Popen(
            [*enter, *map(str, command)], env=environment, stdin=subprocess.DEVNULL, text=True, **options
        )

    def run(self, *command: object) -> None:
        log = self.home / "last-command.log"
        with log.open("w") as output:
            status = self.start(*command, stdout=output, stderr=output).wait()
        assert status == 0, log.read_text()[-6000:]

    def pull_the_plug(self) -> None:
        """Its link goes first, so that no peer is told of a closed connection."""
        if self._owner.poll() is None:
            self.start("ip", "link", "set", "eth0", "down", stderr=subprocess.DEVNULL).wait()
            psutil.Process(self.pid).kill()
            self._owner.communicate()


class Network:
    """A `laptop`, and the named hosts. All mount `shared` at SHARED, and accept the key ~/.ssh/elastic."""

    def __init__(self, folder: Path, addresses: Mapping[str, str]) -> None:
        self._folder, self._addresses = folder, addresses
        self.shared = folder / "shared"
        self.shared.mkdir()
        own_address = next(iter(addresses.values())).rpartition(".")[0] + ".1"
        self._write_system_files({"laptop": own_address, **addresses})
        self.hosts: dict[str, Host] = {}
        self.laptop = Host("laptop", folder)
        (self.laptop.home / ".ssh").mkdir(parents=True)
        shutil.copy(folder / "key", self.laptop.home / ".ssh/elastic")
        self.laptop.run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.laptop.run("ip", "address", "add", f"{own_address}/24", "dev", "switch")
        self._links = 0

    def boot(self, name: str) -> Host:
        """With the disk that it had, if it has run before."""
        host = self.hosts[name] = Host(name, self._folder)
        if not host.home.exists():
            _make_python(host.home / "elastic-env")
        self._links += 1
        port = f"port{self._links}"
        pair = f"ip link add {port} netns {self.laptop.pid} type veth peer name eth0 netns {host.pid}"
        subprocess.run(pair.split(), check=True)
        self.laptop.run("ip", "link", "set", port, "master", "switch", "up")
        host.run("ip", "address", "add", f"{self._addresses[name]}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        eventually(lambda: "listening" in (host.home.parent / "sshd.log").read_text())
        return host

    def close(self) -> None:
        for host in (*self.hosts.values(), self.laptop):
            host.pull_the_plug()

    def _write_system_files(self, addresses: Mapping[str, str]) -> None:
        folder = self._folder
        for name in ("key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        (folder / "passwd").write_text(f"{USER}:*:0:0::{HOME}:/bin/bash\n{Path('/etc/passwd').read_text()}")
        names = "".join(f"{address} {name}\n" for name, address in addresses.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        # As Debian has it. Not on the laptop or the head: with no route out, Ray finds their address by name.
        for name, address in [*addresses.items()][2:]:
            own = names.replace(f"{address} {name}\n", f"127.0.1.1 {name}\n")
            (folder / f"hosts-{name}").write_text(f"127.0.0.1 localhost\n{own}")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        variables = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPidFile none\n"
            f"PasswordAuthentication no\nSetEnv {variables}\n"
        )


def _make_python(prefix: Path) -> None:
    """An environment that has this one's packages, but for elastic itself."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    ours = Path(sysconfig.get_path("purelib"))
    (prefix / ours.relative_to(sys.prefix) / "dependencies.pth").write_text(f"{ours}\n")
    inside = f"{HOME}/{prefix.name}"
    activate = prefix / "bin/activate"
    activate.write_text(activate.read_text().replace(str(prefix), inside))
    for program in ("pip", "ray"):
        script = Path(sys.executable).with_name(program).read_text().partition("\n")[2]
        (prefix / "bin" / program).write_text(f"#!{inside}/bin/python\n{script}")
        (prefix / "bin" / program).chmod(0o755)
