"""The Triton kernels compile for an A100 and an H100, into code that can be fast there."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import pulse_train.kernels.triton as package

triton = pytest.importorskip("triton")

#: Functions that only other kernels call.
INLINED = {f"{package.__name__}.draws.{name}" for name in ("_mix", "_gumbel")}


def all_kernels():
    for _, name, _ in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for key, value in vars(importlib.import_module(name)).items():
            if isinstance(value, triton.runtime.KernelInterface):
                yield f"{name}.{key}"


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spilling_registers(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", str(capability)]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    compiled = list(map(json.loads, output.splitlines()))
    assert {kernel["name"] for kernel in compiled} == set(all_kernels()) - INLINED
    assert [kernel for kernel in compiled if kernel["spilled"]] == []
    # The least that a block may have on any GPU since Ampere.
    assert max(kernel["shared"] for kernel in compiled) <= 99 << 10
    for kernel in compiled:
        multiplies = ".products." in kernel["name"] or ".lora." in kernel["name"]
        multiplies |= kernel["name"].endswith(".decode_attention._attend")
        assert kernel["tensor_cores"] == (multiplies and kernel["half"]), kernel
        # The odd end of a vocabulary is not aligned, and a quantized weight is few bytes.
        if kernel["constants"][0] != "3" and ".dequantize." not in kernel["name"]:
            assert kernel["wide_loads"], kernel
