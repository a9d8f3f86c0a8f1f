"""Turns the parameters of one of an engine's projections into our packing, where they lie."""

import torch
from torch import Tensor, nn

from ..checkpoints.packings import Parts
from ..ops.sizes import cdiv, zeros_with_aligned_rows
from ..quant.elements import ELEMENTS
from ..quant.tensor import Matrices, QuantizedTensor, take_rows
from .packing import Packing

BYTES_AT_ONCE = 1 << 24  # A reload has little memory for temporaries, as the KV cache has taken the rest.
SCALE_ALIGNMENT = 16  # The 4-bit kernels want it, and `prepare` would copy the whole layer to get it.


class Parameters:
    """Keeps a projection's parts at the addresses that they got in the first load, which captured graphs hold.

    The engine's parameters become views of those parts, in the shape and dtype that its loaders expect. So there is one
    copy, and a reload writes straight into it.
    """

    def __init__(self, prefix: str, packing: Packing) -> None:
        self.prefix, self.packing = prefix, packing
        self.parts: Parts = {}
        self._unpacked = 0  # So many experts are in our packing. A refused update stops short of the last.

    def load(self, module: nn.Module, name: str) -> None:
        """Takes in what the engine has just loaded, which in some reloads lies in temporary tensors."""
        parameters = {key: getattr(module, self.prefix + suffix) for key, suffix in self.packing.by_part().items()}
        # The small ones may lie in our own memory at other strides, where we would overwrite them too early.
        loaded = {key: p.data if key == "data" else p.data.clone() for key, p in parameters.items()}
        if not self.parts:
            first = self.packing.read(name, {key: tensor[:1] for key, tensor in loaded.items()})
            self.parts = {key: self._allocate(key, part[0], loaded["data"]) for key, part in first.items()}
        for key in self.parts.keys() - {"data"}:
            padded = self.parts[key].view(torch.uint8)  # An engine's sleep discards the padding too.
            padded.as_strided((padded.untyped_storage().nbytes(),), (1,)).zero_()
        self._unpacked, at_once = 0, cdiv(BYTES_AT_ONCE, loaded["data"][0].nbytes)
        try:
            while self._unpacked < len(loaded["data"]):
                some = slice(self._unpacked, self._unpacked + at_once)
                for key, part in self.packing.read(name, {key: loaded[key][some] for key in loaded}).items():
                    write(self.parts[key][some], part)
                self._unpacked += at_once
        except Exception:  # A partial update may yet mend a refused one, so the other scales must survive.
            for key in loaded.keys() - {"data"}:
                parameters[key].data.copy_(loaded[key])
            raise
        for key in parameters.keys() & {"data", "scales"}:
            self._point(parameters[key], key)
        if (unused := getattr(module, f"{self.prefix}input_scale", None)) is not None:
            unused.data.fill_(1)  # The loaders refuse to replace any other value, as a recalibrated update would.

    def restore(self) -> None:
        """Gives the data the bits that the engine loaded, so that it can write to some experts and leave others."""
        if self._unpacked and (repack := self.packing.repack):
            for expert in self.parts["data"][: self._unpacked]:
                expert.view(torch.uint8).flatten().copy_(repack(expert).flatten())
        self._unpacked = 0

    def free(self, module: nn.Module) -> None:
        """Empties the floats' parameter, so that a model that reads it for itself fails."""
        getattr(module, self.prefix + self.packing.suffixes[0]).data = self.parts.pop("data").new_empty(0)

    def matrices(self, rows: slice, columns: int, dtype: torch.dtype, half: int = 0) -> Matrices:
        """Returns a view of these rows and of the first columns. `half` picks among the scales of whole matrices."""
        data, format = self.parts["data"], self.packing.format
        if format is None:
            return data[:, rows, :columns]
        across = format.grid_of(1, columns)[1]
        grids = {key: self.parts[key][..., :across] for key in self.parts.keys() & {"scales", "zero_points"}}
        if format.block[0] is None:
            grids["scales"] = grids["scales"][:, half, None]
        data = data[..., : ELEMENTS[format.element].items_of(columns)]
        whole = self.parts["global_scales"][:, half, 0] if format.has_global_scale else None
        packed = QuantizedTensor(data, format=format, dtype=dtype, global_scales=whole, **grids)  # type: ignore[arg-type]
        return take_rows(packed, rows)

    def _allocate(self, key: str, one: Tensor, data: Tensor) -> Tensor:
        if key == "data":
            return data.view(-1).view(one.dtype).view(len(data), *one.shape)
        has_4_bits = self.packing.format and self.packing.format.bits == 4
        alignment = SCALE_ALIGNMENT if has_4_bits and key != "global_scales" else 1
        return zeros_with_aligned_rows(one.to(data.device), (len(data), *one.shape), alignment)

    @torch.inference_mode(False)  # A view made in that mode could not be written to by a reload outside it.
    def _point(self, parameter: Tensor, key: str) -> None:
        part = self.parts[key]
        if key == "scales" and part.itemsize != parameter.itemsize:  # These are mxfp4's powers of two, held as floats.
            return
        view = part.view(parameter.dtype)
        view = view.mT if self.packing.transposed and view.mT.shape == parameter.shape else view
        parameter.data = view.view(parameter.shape)


def write(target: Tensor, values: Tensor) -> None:
    if target.data_ptr() != values.data_ptr():
        target.copy_(values)
