"""What the process that test ranks fork from imports."""

import gc
import importlib

import pulse_train.training.train  # noqa: F401
from pulse_train.distributed.tensor_parallel import megatron_core
from tests.support.plots import draw_only_wanted_plots

megatron_core()
for name in ("auto.tokenization_auto", "llama.configuration_llama", "llama.modeling_llama"):
    importlib.import_module(f"transformers.models.{name}")
for name in ("runtime.zero.muon.muon_optimizer", "module_inject.auto_ep_layer"):
    importlib.import_module(f"deepspeed.{name}")
importlib.import_module("tests.support.runs")
draw_only_wanted_plots()
# Or each rank's first collection would visit, and so copy, all that has been imported.
gc.freeze()
