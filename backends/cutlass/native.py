"""Hands tensors to the native libraries, in mirrors of the structs and enums of csrc/*/arguments.cuh."""

import ctypes
from ctypes import Structure, c_float, c_int, c_int64, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import UnsupportedError

DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int32: 3, torch.int64: 4}
DTYPES |= {torch.float8_e4m3fn: 5, torch.float8_e8m0fnu: 6, torch.uint8: 7, torch.int8: 8}
FUNCTIONS = {"silu": 0, "gelu_tanh": 0, "gelu": 1, "relu2": 2}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class View(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("expert_bytes", c_int64),
        *_fields(c_uint32, "row_bytes column_bytes"),
        ("type", c_int),
    )


class Projection(Structure):
    _fields_ = (
        *_fields(View, "weights scales zero_points global_scales bias"),
        *_fields(c_int, "scale_rows scale_columns scale_shift scale_row_shift"),
    )


class Activation(Structure):
    _fields_ = (
        *_fields(c_int, "function gated"),
        *_fields(c_float, "linear cubic limit_before limit_after up_limit up_offset gate_cap up_cap"),
    )


class Layer(Structure):
    _fields_ = (
        ("projections", Projection * 3),
        ("input_scales", View * 2),
        ("activation", Activation),
        *_fields(c_int, "routed_experts shared_experts hidden intermediate num_sms"),
    )


class Schedule(Structure):
    _fields_ = _fields(c_int, "gemv block_m n_splits")


class Call(Structure):
    _fields_ = (
        *_fields(c_void_p, "hidden ids weights expert_map out kept scratch"),
        *_fields(c_int, "id_type weight_type map_type tokens k mapped_ids weight_on_input combine static_scales"),
        ("scaling_factor", c_float),
        ("schedule", Schedule),
    )


class GroupedGemm(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights weight_scales inputs input_scales expert_offsets out workspace"),
        ("workspace_bytes", c_int64),
        *_fields(c_int, "experts outputs width num_sms tile"),
    )


def view(tensor: Tensor | None) -> View:
    """Returns where a tensor of up to three axes lies. It reads no values."""
    if tensor is None:
        return View()
    strides = (stride * tensor.itemsize for stride in tensor.stride()[:3])
    return View(tensor.data_ptr(), *strides, type=DTYPES[tensor.dtype])


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def launch(function: Any, *arguments: Any, device: torch.device) -> None:
    """Calls the function with the current stream as its last argument."""
    function.restype = ctypes.c_char_p
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
    if failure := function(*arguments, stream):
        raise UnsupportedError(f"a CUTLASS kernel did not launch on {device}: {failure.decode()}")


def num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
