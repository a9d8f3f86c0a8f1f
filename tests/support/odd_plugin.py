"""A plugin of variations on the example's backend: some subtly wrong, some right but narrow."""

from dataclasses import replace

import torch
from moe_dispatch_sorted import Sorted

from moe_dispatch import ExpertWeights, Format, hookimpl
from moe_dispatch_backends.reference import TorchBackend


class Bare(Sorted):
    """It declares no feature, so a fault is found only if the cases give way."""

    priority = -1
    capabilities = replace(Sorted.capabilities, features=[], formats=[None])

    def __init__(self):
        self.name = type(self).__name__


class WrapsNegativeIds(Bare):
    def run(self, prepared, call):
        super().run(prepared, replace(call, topk_ids=call.topk_ids.where(call.topk_ids != -1, 3)))


class NarrowsIds(Bare):
    def run(self, prepared, call):
        super().run(prepared, replace(call, topk_ids=call.topk_ids.short().int()))


class CountsARepeatOnce(Bare):
    def run(self, prepared, call):
        repeats = (call.topk_ids[:, :, None] == call.topk_ids[:, None]).tril(-1).any(-1)
        super().run(prepared, replace(call, topk_ids=call.topk_ids.masked_fill(repeats, -1)))


class MasksByMultiplying(Bare):
    def run(self, prepared, call):
        masked = call.topk_weights * (call.topk_ids >= 0)
        super().run(prepared, replace(call, topk_ids=call.topk_ids.clamp(min=0), topk_weights=masked))


class ExpectsZeros(Bare):
    def run(self, prepared, call):
        was_dirty = call.out.isnan()
        super().run(prepared, call)
        call.out.masked_fill_(was_dirty, torch.nan)


class DropsRowsPast128(Bare):
    def run(self, prepared, call):
        place = (call.topk_ids == call.topk_ids.T).tril().sum(1, keepdim=True)
        super().run(prepared, replace(call, topk_ids=call.topk_ids.masked_fill(place > 128, -1)))


class RoundsFp32ToFp16(Bare):
    def run(self, prepared, call):
        super().run(prepared, replace(call, hidden=call.hidden.half().to(call.hidden.dtype)))


class ChangesItsInput(Bare):
    def run(self, prepared, call):
        super().run(prepared, call)
        call.topk_ids.copy_(call.topk_ids.flip(1))
        call.topk_weights.copy_(call.topk_weights.flip(1))


class ScalesSharedExperts(Bare):
    capabilities = Sorted.capabilities

    def run(self, prepared, call):
        super().run(prepared, replace(call, routed_scaling_factor=1.0))
        call.out.mul_(call.routed_scaling_factor)


class KeepsACopy(Bare):
    kept = None

    def run(self, prepared, call):
        if self.kept is None or self.kept[0] is not call.hidden.untyped_storage():
            self.kept = call.hidden.untyped_storage(), ExpertWeights(prepared.w13.clone(), prepared.w2.clone())
        super().run(self.kept[1], call)


class IsBiased(Bare):
    def run(self, prepared, call):
        super().run(prepared, call)
        call.out.mul_(1.02)


class QuantizesUnasked(TorchBackend):
    name = "QuantizesUnasked"

    def activation_format(self, problem):
        return Format("e4m3", (1, 128))


class Narrow(TorchBackend):
    """It takes no case as `make_case` makes it."""

    name = "Narrow"
    capabilities = replace(
        Bare.capabilities,
        dtypes=[torch.float16],
        formats=[Format("int4", (1, 32))],
        activations=["gelu"],
        size_multiple=96,
    )


class Declines(Bare):
    capabilities = replace(Bare.capabilities, needs=["input_scales"])


@hookimpl
def moe_dispatch_backends():
    return [kind() for kind in (*Bare.__subclasses__(), QuantizesUnasked, Narrow)]
