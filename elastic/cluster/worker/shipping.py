"""Giving workers the driver's view: its working directory, its import path and the user's code."""

import hashlib
import importlib
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic.errors import ConfigError

PACKAGE = Path(__file__).parents[2]
"""The folder of elastic's own code."""

_LARGEST_DATA_FILE = 2**20
_LARGEST_TOTAL = 64 * 2**20


@dataclass(frozen=True)
class Shipment:
    cwd: str
    import_path: list[str]
    roots: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """Each folder that the user's code is imported from on the driver's machine, with its files."""

    def unpack(self, scratch: Path) -> None:
        """Run in a worker, before it reads the job."""
        enter_directory(self.cwd)
        sys.path.extend(one for one in self.import_path if one not in sys.path and os.path.exists(one))
        for root, files in self.roots.items():
            # The copy also serves where the original has been edited: every attempt runs the same code.
            place = root if _is_at(Path(root), files) else str(_copy_to(scratch, files))
            sys.path[:] = [place, *(one for one in sys.path if one != place)]
        importlib.invalidate_caches()


def _is_at(root: Path, files: Mapping[str, bytes]) -> bool:
    try:
        return all((root / name).read_bytes() == content for name, content in files.items())
    except OSError:
        return False


def _copy_to(scratch: Path, files: Mapping[str, bytes]) -> Path:
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    root = scratch / f"elastic-task-{digest}"
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Workers on one node unpack at once, and none may import half a file.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
    return root


def enter_directory(cwd: str) -> None:
    """Relative paths then mean what they mean to the driver, wherever its directory exists."""
    if os.path.isdir(cwd):
        os.chdir(cwd)


def pack(*import_paths: str) -> Shipment:
    """Each is `package.module:Name`, or else the name of something built in.

    A package that is not installed travels whole, with the modules beside it that the driver has imported.
    """
    roots: dict[str, dict[str, bytes]] = {}
    for wanted in import_paths:
        top = wanted.partition(":")[0].partition(".")[0]
        places = _places(top) if ":" in wanted and top != "elastic" else []
        if places and not is_installed(places[0]) and str(root := places[0].parent) not in roots:
            roots[str(root)] = _imported_from(root, wanted)
    return Shipment(os.getcwd(), [os.path.abspath(one) for one in sys.path], roots)


def _imported_from(root: Path, wanted: str) -> dict[str, bytes]:
    names = [name for name in list(sys.modules) if "." not in name and name not in ("elastic", "__main__")]
    paths = [
        path for name in names for place in _places(name) if place.parent == root for path in _files(place)
    ]
    if (size := sum(path.stat().st_size for path in paths)) > _LARGEST_TOTAL:
        raise ConfigError(
            f"{wanted} and its neighbours in {root} come to {size >> 20} MB, too much to send "
            "to the workers; install the package on every node, or move its data elsewhere"
        )
    return {str(one.relative_to(root)): one.read_bytes() for one in paths}


def _places(name: str) -> list[Path]:
    """The folders of an imported top-level package, or the file of a module."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(os.path.abspath(place)) for place in places]


def is_installed(place: Path) -> bool:
    """It may be another environment's, which lends its packages through PYTHONPATH or a .pth file."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    is_lent = not {"site-packages", "dist-packages"}.isdisjoint(place.parts)
    return is_lent or any(place.is_relative_to(folder) for folder in folders)


def _files(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    # A folder with no __init__.py may hold anything, such as runs and corpora: only its code travels.
    with_data = (place / "__init__.py").exists()
    found = []
    for folder, folders, names in os.walk(place):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            if path.is_file() and (
                path.suffix == ".py" or (with_data and path.stat().st_size <= _LARGEST_DATA_FILE)
            ):
                found.append(path)
    return found
