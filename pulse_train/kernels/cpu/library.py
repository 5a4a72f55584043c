"""Builds the C kernels on first use, and calls them."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from pulse_train.atomic import write_atomically
from pulse_train.kernels.cpu.processor import bf16_unit

#: Queries in a tile of attention, and keys in a block.
ROWS = 64
#: Tokens in a chunk of the delta rule.
CHUNK = 32
#: The most floats in a vector.
LANES = 16

_HERE = Path(__file__).parent
#: We avoid -march=native, because hosts with different processors may share a home folder.
_INSTRUCTIONS = {
    "AVX512-BF16": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mavx512bf16", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}
_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_TIMEOUT_S = 120


Argument = Tensor | int | float | ctypes.Structure | None


def call(
    name: str, *arguments: Argument, package: str = "", dtype: torch.dtype = torch.float32
) -> None:
    """Call a C kernel, in its build for tensors of `dtype`.

    Tensors and structures go as pointers, so the caller must check shapes, strides and types.
    """
    if has_torch_function(arguments):
        # So a `Recording` sees the call, as it sees those of torch's own functions.
        handle_torch_function(call, arguments, name, *arguments, package=package, dtype=dtype)
        return
    if torch.is_grad_enabled():
        raise RuntimeError("pulse-train's layers have no second derivative: drop create_graph.")
    bound(name, arguments, package, dtype)()


def bound(
    name: str, arguments: Sequence[Argument], package: str, dtype: torch.dtype
) -> Callable[[], object]:
    """A C kernel with its arguments. It holds only the addresses of the tensors."""
    kernel = getattr(library(package, dtype), name)
    if kernel.argtypes is None:
        # ctypes then converts the arguments of all later calls, far faster than Python could.
        kernel.argtypes = [_c_type(argument) for argument in arguments]
    values = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    return partial(kernel, *values)


def _c_type(argument: Argument) -> type:
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p
    if isinstance(argument, ctypes.Structure):
        return ctypes.POINTER(type(argument))
    return ctypes.c_float if isinstance(argument, float) else ctypes.c_int64


@cache
def library(package: str = "", dtype: torch.dtype = torch.float32) -> ctypes.CDLL:
    """Load the kernels for this processor. If that fails, the `OSError` says why.

    Each `package` below this one is a library of its own, which only the models that need it build.
    """
    return load(instruction_set(dtype), package, dtype)


def instruction_set(dtype: torch.dtype = torch.float32) -> str:
    """The instructions that the kernels for `dtype` are built with."""
    widest = torch.backends.cpu.get_cpu_capability()
    if widest == "AVX512" and dtype == torch.bfloat16 and bf16_unit() == "AVX512-BF16":
        return "AVX512-BF16"
    return widest


def load(instructions: str, package: str = "", dtype: torch.dtype = torch.float32) -> ctypes.CDLL:
    """Load the library from the cache, or build it. If both fail, the `OSError` says why."""
    if platform.system() != "Linux" or instructions not in _INSTRUCTIONS:
        raise OSError("the compiled ones need Linux and an x86 processor with AVX2")
    flags = [*_FLAGS, *_INSTRUCTIONS[instructions], f"-DROWS={ROWS}", f"-DCHUNK={CHUNK}"]
    if dtype == torch.bfloat16:
        flags.append("-DBF16")
    files = sorted({*_HERE.glob("*.h"), *(_HERE / package).glob("*.[ch]")})
    sources = [file.read_bytes() for file in files]
    digest = hashlib.sha256(repr((flags, sources, platform.libc_ver())).encode()).hexdigest()
    # This file is code, so it stays out of the token cache, which users may share.
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    cached = Path(home, "pulse-train", "kernels", f"{digest[:20]}.so")
    with suppress(OSError):
        # Loading an incomplete library would crash the process, so check its checksum first.
        content = cached.read_bytes()
        if content == _with_checksum(content[: -hashlib.sha256().digest_size]):
            return ctypes.CDLL(str(cached))
    with TemporaryDirectory() as folder:
        built = _build(flags, [file for file in files if file.suffix == ".c"], Path(folder))
        # The home folder may be full, read-only or `noexec`. Then load the temporary file.
        with suppress(OSError):
            # Ranks that start together each build a copy. A killed rank could leave a stale lock.
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cached, _with_checksum(built.read_bytes()))
            return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))


def _with_checksum(content: bytes) -> bytes:
    """Append the checksum. The dynamic loader ignores extra bytes at the end."""
    return content + hashlib.sha256(content).digest()


def _build(flags: list[str], files: list[Path], folder: Path) -> Path:
    # $CC is ignored: it may hold flags that change the rounding, or that suit only this host.
    if shutil.which("gcc") is None:
        raise OSError("gcc is not on PATH")
    built = folder / "kernels.so"
    command = ["gcc", *flags, *map(str, files), "-o", str(built), "-lm"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise OSError(f"gcc did not finish in {_TIMEOUT_S} s") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        raise OSError(f"gcc failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return built
