"""The backends that the parity suite runs on: all that can run here, and Triton as it runs on older cards."""

from dataclasses import replace

from moe_dispatch.backend import Target
from moe_dispatch.base.devices import target_of
from moe_dispatch.runtime import registry
from moe_dispatch.runtime.selection import obstacles
from moe_dispatch.testing.cases import DEVICE
from moe_dispatch_backends.triton import TritonBackend
from tests.support import older_builds


class TritonAs(TritonBackend):
    """The real kernels, as `architecture` gets them, on whatever is here: the GPU or else the interpreter."""

    capabilities = replace(TritonBackend.capabilities, architectures=None)

    def __init__(self, name, architecture, priority):
        self.name, self.priority, self.target = name, priority, Target(architecture=architecture)

    def moved(self, record):
        return replace(record, target=self.target)

    def run(self, prepared, call):
        super().run(prepared, replace(call, problem=self.moved(call.problem)))

    def bind(self, prepared, call):
        return super().bind(prepared, replace(call, problem=self.moved(call.problem)))

    def backward(self, prepared, backward):
        backward.call = replace(backward.call, problem=self.moved(backward.call.problem))
        return super().backward(prepared, backward)

    def build(self, prepared, problem):
        if DEVICE.type == "cuda":
            super().build(prepared, self.moved(problem))

    def activation_format(self, problem):
        return super().activation_format(self.moved(problem))

    def notes(self, problem):
        return super().notes(self.moved(problem))

    def route(self, logits, bias, rule):
        return super().route(logits, bias, self.moved(rule))


TARGET = target_of(DEVICE)
UNDER_TEST = {name: b for name, b in registry.installed().backends.items() if not obstacles(b, TARGET)}
OLDER_BUILDS = {}
if DEVICE.type == "cpu":
    from tests.support import interpreter

    interpreter.correct()
    UNDER_TEST["triton-sm80"] = TritonAs("triton-sm80", "sm80", 1)
    UNDER_TEST["triton"] = TritonAs("triton", "sm90", TritonBackend.priority)
elif TARGET.capability >= 90:
    older_builds.install()
    OLDER_BUILDS = {f"triton-{name}": TritonAs(f"triton-{name}", name, 1) for name in older_builds.ARCHITECTURES}
    UNDER_TEST |= OLDER_BUILDS
