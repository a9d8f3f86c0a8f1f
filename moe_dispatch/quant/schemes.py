"""Says what each `quant` name means."""

from dataclasses import dataclass, replace

from ..base.errors import InvalidInputError, check_choice, check_count
from .formats import Format

PER_TOKEN, PER_TENSOR = Format("e4m3", (1, None)), Format("e4m3", (None, None))
NVFP4, MXFP4 = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")
INT8_ROWS, E4M7_ROWS = Format("int8", (1, None)), Format("e4m7", (1, None), "e8m0")
WITH_GROUP_SIZE = ("w4a16", "w4a8", "w8a16", "fp8_w8a16")


@dataclass(frozen=True)
class Scheme:
    name: str
    weights: Format  # what float weights are converted to
    activations: Format | None  # the coarsest that a backend may use
    static: Format | None = None  # the same, for weights that have input scales
    on_blackwell: Format | None = None  # the same, from sm100 on
    any_block: bool = True
    takes_zero_points: bool = False

    def matches(self, stored: Format, has_zero_points: bool) -> bool:
        same_kind = (stored.element, stored.scale) == (self.weights.element, self.weights.scale)
        return same_kind and (self.any_block or stored == self.weights) and has_zero_points <= self.takes_zero_points

    def grouped(self, group_size: int | None) -> Format:
        """Returns what float weights are converted to, with a scale for each `group_size` columns if that is given."""
        if group_size is None:
            return self.weights
        check_count("group_size", group_size, 1)
        if self.name not in WITH_GROUP_SIZE and group_size != self.weights.block[1]:
            able = ", ".join(WITH_GROUP_SIZE)
            raise InvalidInputError(f"group_size must be None for {self.name}, as only {able} take one")
        return replace(self.weights, block=(self.weights.block[0], group_size))


# Unless the caller names one, stored weights run by the first that matches them and can use their input scales.
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", Format("e4m3", (128, 128)), Format("e4m3", (1, 128))),
        Scheme("fp8_channel", PER_TOKEN, PER_TOKEN, static=PER_TENSOR, any_block=False),
        Scheme("fp8_tensor", PER_TENSOR, PER_TOKEN, static=PER_TENSOR, any_block=False),
        Scheme("fp8_w8a16", PER_TOKEN, None),
        Scheme("w8a16", INT8_ROWS, None),
        Scheme("int8", INT8_ROWS, INT8_ROWS),
        Scheme("w4a16", Format("int4", (1, 32)), None, takes_zero_points=True),
        Scheme("w4a8", Format("int4", (1, 128)), PER_TOKEN, static=PER_TENSOR),
        Scheme("nvfp4", NVFP4, None, static=NVFP4),
        Scheme("mxfp4", MXFP4, None, on_blackwell=Format("e4m3", (1, 32), "e8m0")),
        Scheme("w12a16", E4M7_ROWS, None, any_block=False),
    )
}
KINDS = dict.fromkeys((scheme.weights.element, scheme.weights.scale) for scheme in SCHEMES.values())


def find_scheme(
    quant: str | None, stored: Format | None, has_zero_points: bool, has_input_scales: bool
) -> Scheme | None:
    """Returns the scheme that runs weights of format `stored` when the caller asks for `quant`; None is floats."""
    if quant is None:
        if stored is None:
            return None
        matching = [scheme for scheme in SCHEMES.values() if scheme.matches(stored, has_zero_points)]
        return next((scheme for scheme in matching if scheme.static and has_input_scales), matching[0])
    check_choice("quant", quant, (*SCHEMES, "fp4"))
    scheme = SCHEMES[quant if quant != "fp4" else "mxfp4" if stored and stored.scale == "e8m0" else "nvfp4"]
    if stored is not None and not scheme.matches(stored, has_zero_points):
        kind = f"{stored}{', with zero points' * has_zero_points}"
        raise InvalidInputError(f"quant is {quant!r} but the weights are {kind}; pass None to run them as stored")
    return scheme


def check_runnable(format: Format) -> None:
    if (format.element, format.scale) not in KINDS:
        scales = " or ".join(repr(scale) for element, scale in KINDS if element == format.element)
        raise InvalidInputError(f"format: weights of {format.element} take scale={scales}, got {format.scale!r}")
    if format.element == E4M7_ROWS.element and format != E4M7_ROWS:
        raise InvalidInputError(f"format: weights of {format.element} take block=(1, None), got {format.block}")
