"""Whether something fits a device. Asked beforehand, since Linux kills a process that overdraws the CPU's memory."""

import os
import re
from pathlib import Path

import torch

from ..base.errors import UnsupportedError

MEMINFO, CONTAINER_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def check_fits(what: str, needed: int, device: torch.device, remedy: str) -> None:
    if needed > (free := free_bytes(device)):
        raise UnsupportedError(f"{what} needs {in_units(needed)}, but {device} has {in_units(free)} free; {remedy}")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in ((MEMINFO, r"MemAvailable: +(\d+)", 1024), (CONTAINER_LIMIT, r"(\d+)", 1)):
        if path.exists() and (match := re.search(pattern, path.read_text())):
            limits.append(int(match[1]) * unit)
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator has no error class of its own.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def in_units(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / unit:,.1f} {name}"
