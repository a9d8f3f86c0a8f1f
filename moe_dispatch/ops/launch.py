"""Holds a kernel launch as a value, so that it can be started or only compiled."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from ..backend import Call, Problem, Target
from .sizes import MAX_PRECOMPILED_SLOTS

INTERPRETED = triton.knobs.runtime.interpret


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # all but the last one, USE_PDL
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most that a thread may use

    def start(self, target: Target, *, only_compile: bool = False) -> Any:
        use_pdl = has_pdl(target)
        return self.kernel.run(
            *self.arguments,
            use_pdl,
            grid=self.grid,
            warmup=only_compile,
            num_warps=self.warps,
            num_stages=self.stages,
            maxnreg=self.registers,
            launch_pdl=use_pdl,
            enable_fp_fusion=True,  # Triton 3.9 warns unless it is named
        )


Shortcut = Callable[[Iterable[Launch]], None]


class Starter:
    """Starts launches that always take the same binaries. It searches for those only once, since Triton is slow to."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._shortcuts: dict[int, Shortcut] = {}  # by device

    def start(self, launches: Iterable[Launch]) -> None:
        if shortcut := self.shortcut():
            return shortcut(launches)
        binaries = [launch.start(self.target) for launch in launches]
        # A hook may have stopped the compiler.
        if not (INTERPRETED or _is_watched()) and all(isinstance(binary, CompiledKernel) for binary in binaries):
            device = triton.runtime.driver.active.get_current_device()
            self._shortcuts[device] = functools.partial(_start_binaries, binaries, device, has_pdl(self.target))

    def shortcut(self) -> Shortcut | None:
        """Returns what starts the binaries directly, if they are known. It also takes addresses in place of tensors."""
        if not self._shortcuts or _is_watched():
            return None
        return self._shortcuts.get(triton.runtime.driver.active.get_current_device())


def _start_binaries(binaries: list[CompiledKernel], device: int, use_pdl: bool, launches: Iterable[Launch]) -> None:
    stream = triton.runtime.driver.active.get_current_stream(device)
    for launch, binary in zip(launches, binaries, strict=True):
        (x, y, z), arguments = (*launch.grid, 1, 1)[:3], launch.arguments
        # The last line of JITFunction.run, with None for the hooks and what they would be told.
        binary.run(x, y, z, stream, binary.function, binary.packed_metadata, None, None, None, *arguments, use_pdl)


@functools.lru_cache(maxsize=4096)
def starter_for(target: Target, signature: Hashable) -> Starter:
    """Returns the starter that launches of one signature share.

    signature: differs whenever the launches' kernels, options, constants, integers or `pointers` do.
    Tensors fresh from torch's allocator are always aligned, so their addresses need not count.
    """
    return Starter(target)


def start_all(launches: Iterable[Launch], target: Target, signature: Hashable) -> None:
    starter_for(target, signature).start(launches)


def _is_watched() -> bool:
    """Tells whether a profiler or a debugging mode needs launches to take Triton's own way."""
    runtime = triton.knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # chains, unless a user has replaced them
    hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return bool(hooked or runtime.debug or triton.knobs.compilation.instrumentation_mode)


def pointers(*tensors: torch.Tensor | None) -> Hashable:
    """Returns all that Triton compiles for in these arguments."""
    return tuple([None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors])


def constants(*values: Any) -> list[Any]:
    """Marks fields of a tuple argument as known at compile time."""
    return [None if value is None else tl.constexpr(value) for value in values]


def has_pdl(target: Target) -> bool:
    return (target.capability or 0) >= 90


def compile_all(
    launches: Callable[[Call], Iterable[Any]],
    problem: Problem,
    more_sizes: Callable[[Problem], Iterable[int]] | None = None,
) -> None:
    """Compiles and loads the Triton kernels that calls like `problem` take, whatever their tokens and k.

    more_sizes: for one k, the token counts whose launches may differ from those of every power of two.
    """
    # Triton compiles anew for an integer that is 1, and for one that is a multiple of 16.
    kinds = defaultdict(list)
    for k in range(1, min(problem.all_experts or problem.experts, 32) + 1):
        kinds[k == 1, k % 16 == 0, (k + problem.shared) % 16 == 0].append(k)
    compiled = set()
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        # A kind's largest k takes the grouped kernels at the few tokens where its smallest does not.
        for k in {k for alike in kinds.values() for k in (alike[0], alike[-1])}:
            sizes = {1 << power for power in range(MAX_PRECOMPILED_SLOTS.bit_length())}
            sizes.update(more_sizes(replace(problem, k=k)) if more_sizes else ())
            for tokens in {max(1, min(size, MAX_PRECOMPILED_SLOTS // k)) for size in sizes}:
                steps = launches(sample_call(replace(problem, tokens=tokens, k=k)))
                compiled |= {one.start(problem.target, only_compile=True) for one in steps if isinstance(one, Launch)}
    for kernel in compiled - {None}:  # A hook may have stopped the compiler.
        binary = kernel if isinstance(kernel, CompiledKernel) else kernel.result()
        binary[1, 1, 1]  # Asking for a launcher builds it, and loads the binary onto the GPU.


def sample_call(problem: Problem) -> Call:
    """Returns a call with the problem's features and no memory, which is enough to compile for."""
    hidden = torch.empty(problem.tokens, problem.hidden, dtype=problem.dtype, device="meta")
    return Call(
        problem=problem,
        hidden=hidden,
        topk_weights=hidden.new_empty((problem.tokens, problem.k), dtype=torch.float32),
        topk_ids=hidden.new_empty((problem.tokens, problem.k), dtype=torch.int32),
        expert_map=hidden.new_empty(problem.all_experts, dtype=torch.int32) if problem.all_experts else None,
        weight_on_input="weight_on_input" in problem.features,
        combine="uncombined" not in problem.features,
        out=hidden,
    )
