"""How much more memory this process may take."""

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""The limit, the usage, and the part of that which can be reclaimed, in cgroups 2 and 1."""


def _read_field(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def _list_container_room() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        for group in (Path(own), *Path(own).parents) if controller in _CONTROLLERS else ():
            folder = _CGROUPS / controller / group.relative_to("/")
            limit, usage, spare = _CONTROLLERS[controller]
            # Without a limit, a file is missing or says "max".
            with contextlib.suppress(OSError, ValueError, IndexError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield free + _read_field(folder / "memory.stat", spare)


def count_available_bytes() -> int:
    """The least that the machine, the container and `ulimit` leave."""
    rooms = [_read_field(Path("/proc/meminfo"), "MemAvailable") * 1024, *_list_container_room()]
    for kind, used in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - _read_field(Path("/proc/self/status"), used) * 1024)
    return max(min(rooms), 0)
