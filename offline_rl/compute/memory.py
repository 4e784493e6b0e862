"""Refuses work that would not fit in memory, before it starts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from offline_rl.errors import InputError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def require_memory(what: str, on_host: int, on_device: int = 0, way_out: str = "") -> None:
    """Compares each need, in bytes, with its own limit."""
    for needed, free, place in ((on_host, free_on_host(), "memory"), (on_device, device_limit(), "device memory")):
        if needed > free:
            raise InputError(
                f"{what} needs {needed / 1e9:,.1f} GB of {place}, and {free / 1e9:,.1f} GB is free. {way_out}".strip()
            )


def require_room_to_train(learners: Any, data: Any, n_seeds: int, held: int = 1) -> None:
    """Takes arrays, or their shapes alone. The data counts `held` times. Saving copies the learners twice."""
    from offline_rl.compute.devices import seed_mesh

    size, devices = size_of(learners), seed_mesh(n_seeds).devices
    copies = 3 if devices[0].platform == "cpu" else 2
    what = "Training (see buffer_size, hidden_dims and n_seeds)"
    require_memory(what, on_host=copies * size, on_device=size // len(devices) + held * size_of(data))


def size_of(tree: Any) -> int:
    """In bytes. An array that the tree holds twice counts once."""
    import jax

    return sum({id(x): x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)}.values())


def device_limit() -> float:
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def free_on_host() -> float:
    """The least that the machine, `ulimit -v`, and a container or cluster job leave."""
    process, room = psutil.Process(), [psutil.virtual_memory().available, *free_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


def free_in_cgroups() -> Iterator[int]:
    """Under each limit on this process's cgroup or one above it. Cached files can be dropped, so they count as free."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, limit, usage, prefix = CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage, prefix = CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # It is not mounted here, or its limit is "max".
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached
