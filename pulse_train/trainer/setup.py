"""Setting up a run: the processes, the layout and the model config. No data is read yet."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from pulse_train.config.megatron import idle_flags
from pulse_train.config.options import flag
from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.device import deterministic_kernels
from pulse_train.distributed.layout import Layout
from pulse_train.distributed.mesh import Mesh
from pulse_train.distributed.world import join_world
from pulse_train.engine import internals
from pulse_train.engine.mpu import Mpu
from pulse_train.engine.settings import check_settings, choose_zero_stage, deepspeed_settings
from pulse_train.engine.user_config import adopt, read_user_config
from pulse_train.errors import TrainingError, UserError
from pulse_train.model.config import DTYPES, ModelConfig
from pulse_train.model.transformer import Transformer
from pulse_train.optim.adamw import optimizer_class
from pulse_train.planning.defaults import default_lr, with_defaults, with_run_defaults
from pulse_train.planning.estimator.sizes import LayerSizes
from pulse_train.planning.gpu_defaults import GpuDefaults
from pulse_train.reporting.trackers.tracker import chosen_services
from pulse_train.run.compatibility import resumed_options
from pulse_train.run.downloads import earlier_choices, shared_folders
from pulse_train.trainer.kernel_report import own_kernels, report_kernels
from pulse_train.weights.model_source import ModelSource, resolve_model

#: The rates of dropout that a model's config may name, and our options for them.
_DROPOUTS = {"attention_dropout": "attention_dropout", "resid_pdrop": "hidden_dropout"}


@dataclass
class RunSetup:
    #: With every default that depends on the machine or the model filled in.
    config: TrainConfig
    mesh: Mesh
    model_source: ModelSource
    model_config: ModelConfig
    #: DeepSpeed's config.
    settings: dict[str, Any]
    #: The name of the kernels in use. Other kernels round differently.
    kernels: str
    #: The GiB of GPU memory that the layout was chosen for, or 0.
    gpu_memory: float = 0

    def build_model(self, **changes: Any) -> Transformer:
        """Build this rank's pipeline stage."""
        stage, stages = self.mesh.rank("pipeline"), self.mesh.size("pipeline")
        return Transformer(replace(self.model_config, **changes), stage, stages)


@contextmanager
def set_up(config: TrainConfig, choose_layout: bool = False) -> Iterator[RunSetup]:
    """Join the other ranks and check the flags. Only `train` has its layout chosen."""
    with join_world(config) as world, internals.attached(world.device, world.timeout):
        defaults = GpuDefaults(config, world, choose_layout)
        with world.together():
            chosen_services(config)
            resumed = resumed_options(config) if world.rank == 0 else {}
        resumed = world.broadcast(resumed)
        config = with_run_defaults(config, resumed)
        folders = shared_folders(config, world, earlier_choices(config, world))
        with world.together():
            source = resolve_model(config, folders)
            spec = source.spec
            _check_method(config, source)
            sizes = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
            data_ranks = max(world.size // (sizes[0] * sizes[1]), 1)
            user = read_user_config(config.deepspeed_config)
            streams = max(data_ranks // config.context_parallel_size, 1)
            config = adopt(config, user, streams, default_lr(config, source, resumed))
            config = with_defaults(config, source, world.device)
            config, notes = choose_zero_stage(defaults.apply(config, user, source), data_ranks)
            within_data = config.expert_model_parallel_size, config.context_parallel_size
            layout = Layout(world.size, *sizes, config.zero_stage or 0, *within_data)
            layout.check(spec.shape)
            block = _largest_block(source, layout)
            settings = deepspeed_settings(config, user, layout.data, world.device, block)
            optimizer_class(config)
            mine = own_kernels(config, spec, world.device)
        kernels, kernel_notes = report_kernels(mine, world)
        notes += kernel_notes
        mesh = Mesh(world, layout, config.sequence_parallel)
        check_settings(settings, config.deepspeed_config, Mpu(mesh))
        if idle := idle_flags(config):
            notes.append(f"These flags have no effect here: {' '.join(idle)}")
        if config.tile_size and not config.recomputes:
            notes.append("--tile-size has no effect without --checkpoint-activations.")
        for key, ours in _DROPOUTS.items():
            if getattr(spec.hf_config, key, 0) and not getattr(config, ours):
                notes.append(f"The config's {key} is not applied; {flag(ours)} is.")
        where = torch.cuda.get_device_name() if world.device.type == "cuda" else "the CPU"
        divided = f"; experts divided among {layout.expert}" * (layout.expert > 1)
        divided += f"; tokens divided among {layout.context}" * (layout.context > 1)
        world.print(
            f"{spec.model_type} in {config.precision} on {where}; processes: {world.size} = "
            f"tensor {layout.tensor} x pipeline {layout.pipeline} x data {layout.data}"
            f"{divided}; ZeRO {layout.zero}"
        )
        world.print(*folders.notes, *notes)
        model_config = source.model_config(
            tp=mesh.tp,
            ep=mesh.ep,
            cp=mesh.cp,
            dtype=DTYPES[config.precision],
            device=world.device,
            attention_dropout=config.attention_dropout,
            hidden_dropout=config.hidden_dropout,
            recompute=config.recomputes,
            recompute_layers=config.recompute_num_layers,
            tile_size=config.tile_size_on(world.device.type),
            offload=config.offload_activations,
            neftune_alpha=config.neftune_noise_alpha,
            aux_loss_coef=config.router_aux_loss_coef,
        )
        setup = RunSetup(config, mesh, source, model_config, settings, kernels, defaults.gpu_memory)
        with world.together():
            # Building without memory finds a split that the quantized weights do not allow.
            setup.build_model(device=torch.device("meta"))
        exact = deterministic_kernels() if config.deterministic_mode else nullcontext()
        with _explaining_memory(config), exact:
            yield setup


def _largest_block(source: ModelSource, layout: Layout) -> int:
    """The elements by which ZeRO 3 sizes its prefetching. All ranks get the same number."""
    if layout.zero < 3:
        return 0
    return LayerSizes(source.model_config(), layout.tensor).block_elements


def _check_method(config: TrainConfig, source: ModelSource) -> None:
    needs_lora = ("lora_alpha", "lora_dropout", "lora_target_modules", "modules_to_save")
    asked = [flag(name) for name in needs_lora if getattr(config, name)]
    if source.lora is None and (asked := asked + ["--quantize"] * bool(source.quantization)):
        raise UserError(f"{asked[0]} is for training an adapter. Add --lora-rank, such as 16.")
    if config.router_aux_loss_coef and not source.spec.num_experts:
        raise UserError("--router-aux-loss-coef: this model has no experts. Leave the flag out.")
    if (config.recompute_num_layers or 0) > source.spec.num_layers:
        raise UserError(
            f"--recompute-num-layers {config.recompute_num_layers}: the model has only "
            f"{source.spec.num_layers} layers. For all of them, give --checkpoint-activations."
        )


@contextmanager
def _explaining_memory(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (exhausted or "can't allocate memory" in str(error)):
            raise
        raise TrainingError(
            "Out of memory. Try --checkpoint-activations, --offload-activations, "
            "--context-parallel-size, or a smaller --micro-batch-size or "
            f"--seq-length. `pulse-train plan --model {config.model} --gpus N --gpu-memory GB` "
            "lists the layouts that fit."
        ) from None
