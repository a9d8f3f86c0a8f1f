"""Lets Triton's own launching code run with no GPU. Only its compiler and its driver are stand-ins."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel


class Uncompiled(CompiledKernel):
    def __init__(self, source, target, options, **_):
        self.src, self.options, self.name, self.kernel, self.hash = source, options, source.name, b"", ""
        self.metadata = self.packed_metadata = SimpleNamespace(shared=0, num_warps=options["num_warps"], warp_size=32)
        self.metadata_group = self.module = self.function = self._run = None


class Driver:
    """Notes each launch as (device, stream, grid, kernel, arguments)."""

    def __init__(self):
        self.device, self.stream, self.launches = 0, 0, []
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1},
        )

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            self.launches.append((self.device, stream, (x, y, z), function, arguments))

        return launch


def install():
    triton.compiler.compile = Uncompiled
    triton.runtime.driver.set_active(driver := Driver())
    return driver
