"""Corrects Triton's interpreter, whose bf16 arithmetic and narrowing casts are wrong, and speeds it up."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe_dispatch.ops import launch
from moe_dispatch_backends.triton import gemv
from moe_dispatch_backends.triton.kernels import decode

TORCH_DTYPES = {"fp8e4nv": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Builder = interpreter.InterpreterBuilder


def _to_torch(handle):
    data = np.array(handle.data)
    name = handle.dtype.scalar.name
    return (
        torch.from_numpy(data.view(np.uint8)).view(TORCH_DTYPES[name]) if name in TORCH_DTYPES else torch.tensor(data)
    )


def _cast(self, source, target, rounding=None):
    target = target.scalar
    if target.name not in TORCH_DTYPES:
        return _stock_cast(self, source, target)
    values = _to_torch(interpreter.TensorHandle(np.ravel(source.data), source.dtype)).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)  # the instruction saturates
    data = values.to(TORCH_DTYPES[target.name]).view(torch.uint8).numpy().view(interpreter._get_np_dtype(target))
    return interpreter.TensorHandle(data.reshape(source.data.shape), target)


def _dot(self, a, b, total, *precision):
    product = _cast(self, a, tl.float32).data @ _cast(self, b, tl.float32).data
    return interpreter.TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)


def _binary(self, a, b, operation):
    if a.dtype.scalar != tl.bfloat16:  # whose bits the stock version takes for integers
        return _stock_binary(self, a, b, operation)
    return _cast(
        self, _stock_binary(self, _cast(self, a, tl.float32), _cast(self, b, tl.float32), operation), tl.bfloat16
    )


def _fma(self, a, b, addend):
    a, b, c = (_cast(self, one, tl.float32).data.astype(np.float64) for one in (a, b, addend))
    return _cast(self, interpreter.TensorHandle((a * b + c).astype(np.float32), tl.float32), addend.dtype)


def _inline_assembly(self, text, constraints, values, types, is_pure, pack):
    words = values[0].data.astype(np.uint32)
    results = {
        decode.SPREAD.value: [interpreter.TensorHandle(words & 15 | words >> 4 << 16, tl.uint32)],
        "mov.b32 {$0, $1}, $2;": [interpreter.TensorHandle((words >> s).astype(np.uint16), tl.uint16) for s in (0, 16)],
    }[text]
    return SimpleNamespace(get_result=results.__getitem__)


def _splat(self, target, scalar):
    # A comparison's result is labelled with its operands' type, and Triton 3.9 refuses that as a mask.
    return _stock_splat(self, target, interpreter.TensorHandle(scalar.data, target.scalar))


def _patch_tensor(tensor, scope):
    _stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4


def _convert_argument(argument):
    # Inside a tuple a constant would stay wrapped, where a kernel's own constants are plain.
    return argument.value if isinstance(argument, tl.constexpr) else _stock_convert_argument(argument)


def _call_helper(self, *arguments, **keywords):
    # The stock version patches the whole language again on every call. The kernel's launch has done that.
    if self.fn.__module__.startswith("triton.") and self not in _patched_for:
        _patched_for.add(self)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*arguments, **keywords)


def _launch(self, *arguments, **keywords):
    _patched_for.clear()
    with np.errstate(all="ignore"):
        return _stock_launch(self, *arguments, **keywords)


def _taller_gemv(*problem, **options):
    config = _stock_gemv(*problem, **options)
    return msgspec.structs.replace(config, n=max(config.n, 64))  # The interpreter's time goes by programs.


_stock_gemv, _stock_splat = gemv.default_config, Builder.create_splat
_stock_cast, _stock_patch_tensor = Builder.cast_impl, interpreter._patch_lang_tensor
_stock_convert_argument, _stock_binary = interpreter._implicit_cvt, Builder.binary_op
_stock_launch, _patched_for = interpreter.GridExecutor.__call__, set()


def correct():
    Builder.cast_impl = Builder.create_fp_to_fp = _cast
    Builder.create_dot, Builder.create_splat = _dot, _splat
    Builder.binary_op, Builder.create_fma, Builder.create_inline_asm = _binary, _fma, _inline_assembly
    Builder.get_bf16 = lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16)
    tl.constexpr.__rmod__ = lambda self, other: other % self.value
    interpreter._implicit_cvt = _convert_argument
    interpreter._patch_lang_tensor = _patch_tensor
    interpreter.InterpretedFunction.__call__ = _call_helper
    interpreter.GridExecutor.__call__ = _launch
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    gemv.default_config = _taller_gemv
    launch.has_pdl = lambda target: False  # inline assembly
