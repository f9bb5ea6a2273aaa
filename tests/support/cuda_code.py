"""Generates the CUDA code that `torch.compile` would, and builds it, on a machine with no GPU.

The compiled function is traced and run on the CPU. Each of its graphs is also copied onto fake CUDA
tensors and given to Inductor, which is told that it has a certain card.
"""

import contextlib
import copy
import functools
import re
import types
from typing import NamedTuple
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads: int
    """The most on one multiprocessor."""
    shared_memory: int
    """The most bytes of it that one thread block may ask for."""

    @property
    def half(self):
        return torch.bfloat16 if self.capability >= (8, 0) else torch.float16


T4 = Card("T4", (7, 5), 40, 1024, 65536)
A100 = Card("A100", (8, 0), 108, 2048, 166912)
L4 = Card("L4", (8, 9), 58, 1536, 101376)
H100 = Card("H100", (9, 0), 132, 2048, 232448)
CARDS = (T4, A100, L4, H100)


class Binary(NamedTuple):
    name: str
    shared_memory: int
    uses_tensor_cores: bool


@contextlib.contextmanager
def pretending(card):
    """Make torch answer questions about the GPU as if it had this card."""
    major, minor = card.capability
    properties = types.SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=2**34,
        L2_cache_size=2**22,
        shared_memory_per_block_optin=card.shared_memory,
    )
    for_inductor = DeviceProperties(
        "cuda", 0, card.multiprocessors, 10 * major + minor, major, 65536, card.threads, 1024, 32
    )
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": card.capability,
        "torch.cuda.get_device_name": card.name,
        "torch.cuda.is_bf16_supported": major >= 8,
        "torch.cuda.current_device": 0,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": major >= 8,
        "torch._inductor.runtime.hints.DeviceProperties.create": for_inductor,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": card.name,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        yield


class _Generated(BaseException):
    """Ends a compilation once there is code, which could not be loaded here."""


def _generate_only(lowering):
    raise _Generated(lowering.codegen()[0].value)


def _on_cuda(value):
    if isinstance(value, torch.device):
        return CUDA
    # The compiler passes a Python float as such a scalar, which is on the CPU on any machine.
    if not isinstance(value, torch.Tensor) or (value.dtype == torch.float64 and value.ndim == 0):
        return value
    with value.fake_mode:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)


def _code_of(graph, inputs, options):
    graph = copy.deepcopy(graph)
    for module in graph.modules():  # FlexAttention's mask and score functions are submodules.
        for node in module.graph.nodes:
            node.args = torch.fx.node.map_aggregate(node.args, _on_cuda)
            node.kwargs = torch.fx.node.map_aggregate(node.kwargs, _on_cuda)
            if "val" in node.meta:
                node.meta["val"] = tree_map(_on_cuda, node.meta["val"])
        module.recompile()
    try:
        with mock.patch.object(GraphLowering, "compile_to_module", _generate_only):
            compile_fx.compile_fx_inner(graph, [_on_cuda(each) for each in inputs], **options)
    except _Generated as generated:
        return generated.args[0]
    return ""  # The graph computes nothing.


@contextlib.contextmanager
def generating_for(*cards):
    """Yield, for each card, a list that receives the code of every graph that Inductor is given."""
    codes = {card: [] for card in cards}

    def inner_compile(graph, inputs, **options):
        for card in cards:
            with pretending(card):
                codes[card].append(_code_of(graph, inputs, options))
        return make_boxed_func(graph.forward)

    compile_graph = functools.partial(compile_fx.compile_fx, inner_compile=inner_compile)
    torch.compiler.reset()
    with (
        mock.patch.object(compile_fx, "compile_fx", compile_graph),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield codes
    torch.compiler.reset()


def kernels_in(codes):
    """Return the name and the source of each Triton kernel in the generated code."""
    return re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", "\n".join(codes), re.S)


def has_cpp(codes):
    return any("async_compile.cpp" in code for code in codes)


def product_types(codes):
    """Return the dtype of the output of each matrix product that is left to cuBLAS."""
    found = []
    for code in codes:
        dtypes = {}
        for line in code.splitlines():
            if made := re.search(r"(buf\d+) = empty_strided_cuda\(.*, (torch\.\w+)\)", line):
                dtypes[made[1]] = made[2]
            elif reused := re.search(r"(buf\d+) = (?:reinterpret_tensor\()?(\w+).*# reuse", line):
                dtypes[reused[1]] = dtypes.get(reused[2])
            elif product := re.search(r"extern_kernels\.\w*mm\(.*out=(buf\d+)", line):
                found.append(dtypes[product[1]])
    return found


def build(card, codes):
    """Compile each kernel into the card's machine code, in the first configuration to be tried."""
    binaries = []
    with pretending(card), mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        for name, source in kernels_in(codes):
            kernel = getattr(PyCodeCache.load(source), name)
            with torch._inductor.config.patch(use_static_cuda_launcher=False):
                binary = kernel._precompile_config(kernel.configs[0]).kernel
            binaries.append(_described(name, binary))
    return binaries


def build_kernel(card, kernel, arguments, options):
    """Compile a Triton function for the card, specialized as a launch with `arguments` would be."""
    target = GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)
    driver = mock.Mock(**{"active.get_current_target.return_value": target})
    driver.active.get_current_device.return_value = card  # Binaries are cached by the device.
    with mock.patch("triton.runtime.jit.driver", driver):
        binary = kernel.warmup(*arguments, grid=(1,), **options)
    return _described(kernel.__name__, binary)


def _described(name, binary):
    assert binary.asm["cubin"]
    return Binary(name, binary.metadata.shared, "mma" in binary.asm["ptx"])
