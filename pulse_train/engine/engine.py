"""DeepSpeed's plain engine and its pipeline engine, behind one `step` method."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from pulse_train.config.runs import TrainConfig
from pulse_train.distributed.mesh import MODEL_AXES, Mesh
from pulse_train.engine import internals
from pulse_train.engine.expert_optimizer import ExpertOptimizer, experts_hidden, is_divided
from pulse_train.engine.internals import deepspeed
from pulse_train.engine.modules import ForwardStep, PipelineStage, PlainModule
from pulse_train.engine.mpu import Mpu
from pulse_train.engine.sharded_step import ShardedStep
from pulse_train.model.placement import TensorSlice, WeightSource, placement_of
from pulse_train.model.recompute import RecomputedBlock
from pulse_train.optim.adamw import MOMENTS, clip_gradients, make_optimizer

#: Each trained weight has these fp32 tensors: its master copy and Adam's two moments.
STATE_KINDS = ("weight", *MOMENTS)


def zero_init(settings: dict[str, Any], mesh: Mesh) -> Any:
    """Return a context in which ZeRO 3 divides each layer's weights as soon as it is built."""
    zero = settings["zero_optimization"]
    if zero["stage"] < 3:
        return deepspeed.zero.Init(enabled=False)
    return deepspeed.zero.Init(
        data_parallel_group=mesh.group("data"),
        config_dict_or_path=deepcopy(settings),
        mpu=Mpu(mesh),
    )


class Engine:
    """The weights have no values until `load` has given them some."""

    def __init__(
        self, model: nn.Module, config: TrainConfig, settings: dict[str, Any], mesh: Mesh
    ) -> None:
        """A `PipelineStage` runs on the pipeline engine, and any other model on the plain one."""
        self._mesh, self._stage = mesh, model if isinstance(model, PipelineStage) else None
        if self._stage is not None:
            self._stage.ready()
        self._rows = config.micro_batch_size * mesh.size("data")
        module = self._stage or PlainModule(model)
        trained = [p for p in module.parameters() if p.requires_grad]
        #: What DeepSpeed trains: all but the experts that `self._experts` has.
        self._trained = [p for p in trained if not is_divided(p)]
        self._frozen = [p for p in module.parameters() if not p.requires_grad]
        self._adam = make_optimizer(self._trained, config)
        blocks = [each for each in module.modules() if isinstance(each, RecomputedBlock)]
        with internals.quietly(), experts_hidden(module), internals.gathered_whole(blocks):
            self._engine, *_ = deepspeed.initialize(
                model=module,
                optimizer=self._adam,
                config=deepcopy(settings),
                mpu=None if self._stage else Mpu(mesh),
            )
        internals.report_overflow_instead_of_raising(self._engine)
        for flat in internals.optimizer_tensors(self._engine):
            self._adam.state[flat] = {kind: torch.zeros_like(flat) for kind in MOMENTS}
        self._experts, self._adams = None, [self._adam]
        if mesh.ep.size > 1:
            self._experts = ExpertOptimizer(list(filter(is_divided, trained)), config, mesh)
            self._adams += filter(None, [self._experts.adam])
        self.restore({"adam_steps": 0, "loss_scale": {}})
        self._own_norm: Tensor | None = None
        self._clip = config.clip_grad
        self._zero_stage = config.zero_stage
        if self._stage:
            internals.send_shapes_between_hosts(
                self._engine, mesh.world, self._stage.model.config.dtype
            )
        if not self._zero_stage:
            self._adam.register_step_pre_hook(self._clip_gradients)
            if mesh.size("data") == 1:
                internals.skip_gradient_exchange(self._engine)
        elif internals.keeps_flat_fp32_gradients(self._engine):
            self._sharded_step = ShardedStep(self._engine, self._trained, self._clip, mesh)
            internals.replace_optimizer_step(self._engine, self._take_sharded_step)
        elif self._zero_stage < 3:
            internals.reduce_to_owners(self._engine)
            if self._experts:
                internals.extend_gradient_norm(self._engine, self._experts.step)

    def close(self) -> None:
        """Remove ZeRO's gradient hooks, which would keep the model and its groups for ever."""
        self._engine.destroy()

    def step(self, forward_steps: Sequence[ForwardStep], lr: float) -> float | None:
        """Take one optimizer step. Return the gradient's norm, or None if it is not finite."""
        engine = self._engine
        for group in (group for adam in self._adams for group in adam.param_groups):
            group["lr"] = lr
        engine.train()
        engine.set_train_batch_size(len(forward_steps) * self._rows)
        if self._stage:
            engine.train_batch(self._queue(forward_steps))
        else:
            for number, forward_step in enumerate(forward_steps, 1):
                # The engine's own count goes wrong when the number of micro-batches varies.
                engine.set_gradient_accumulation_boundary(number == len(forward_steps))
                engine.backward(engine(forward_step))
                engine.step()
        if not engine.was_step_applied():
            return None
        norm = float(engine.get_global_grad_norm() if self._own_norm is None else self._own_norm)
        return norm if norm < float("inf") else None

    @torch.no_grad()
    def score(self, forward_steps: Sequence[ForwardStep]) -> None:
        """Run `forward_steps` without dropout or gradients."""
        self._engine.eval()
        if self._stage:
            self._engine.eval_batch(
                self._queue(forward_steps),
                reduce_output=None,
                bcast_loss=False,
                num_micro_batches=len(forward_steps),
            )
        else:
            for forward_step in forward_steps:
                self._engine(forward_step)

    def load_frozen(self, source: WeightSource) -> None:
        for parameter in self._frozen:
            placement_of(parameter).fill(*internals.held_values(parameter), source)

    def owned_frozen(self) -> Iterator[tuple[TensorSlice, Tensor]]:
        """Like `owned`, for the frozen weights of a model that is saved in full."""
        for parameter in self._frozen:
            holders = self._mesh.ep.size if is_divided(parameter) else 1
            mine = self._zero_stage == 3 or self._mesh.rank("data") < holders
            if mine and placement_of(parameter).owner:
                yield from placement_of(parameter).views(*internals.held_values(parameter))

    def load(self, kind: str, source: WeightSource) -> None:
        """Read this rank's share of the trained weights, or of one of Adam's moments."""
        for parameter, start, values in self._shares(kind):
            placement_of(parameter).fill(values, start, source)
        if kind == "weight":
            internals.refresh_weights(self._engine)
            if self._experts:
                self._experts.refresh_weights()

    def owned(self, kind: str) -> Iterator[tuple[TensorSlice, Tensor]]:
        """Yield the slices that this rank saves. Each element is on exactly one rank."""
        mesh = self._mesh
        for number, (parameter, start, values) in enumerate(self._shares(kind)):
            mine = self._zero_stage or number % mesh.size("data") == mesh.rank("data")
            if mine and placement_of(parameter).owner:
                yield from placement_of(parameter).views(values, start)

    def state(self) -> dict[str, Any]:
        """Return the optimizer's state other than its tensors: the step count and loss scale."""
        first = self._adam.state[internals.optimizer_tensors(self._engine)[0]]
        # torch counts the steps for each tensor, and apex for each group.
        steps = max(int(first["step"]), self._adam.param_groups[0]["step"])
        return {"adam_steps": steps, "loss_scale": internals.scaler_state(self._engine)}

    def restore(self, state: dict[str, Any]) -> None:
        for adam in self._adams:
            for flat, moments in adam.state.items():
                moments["step"] = flat.new_full((), state["adam_steps"])
            for group in adam.param_groups:
                group["step"] = state["adam_steps"]
        internals.restore_scaler(self._engine, state["loss_scale"])

    @property
    def loss_scale(self) -> float | None:
        return internals.scaler_state(self._engine).get("cur_scale")

    def _shares(self, kind: str) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
        for parameter in self._trained:
            if master := internals.master_of(self._engine, parameter):
                flat = master.flat if kind == "weight" else self._adam.state[master.flat][kind]
                values = flat.detach().view(-1).narrow(0, master.offset, master.size)
                yield parameter, master.start, values
        if self._experts:
            yield from self._experts.shares(kind)

    def _queue(self, forward_steps: Sequence[ForwardStep]) -> Iterator[tuple[Tensor, Tensor]]:
        """Give the stage its forward steps. DeepSpeed demands inputs, so it gets dummies."""
        assert self._stage is not None
        self._stage.forward_steps.extend(forward_steps)
        return repeat((torch.zeros(1, dtype=torch.long, device=self._mesh.world.device),) * 2)

    def _take_sharded_step(self) -> None:
        self._own_norm = self._sharded_step(self._experts.step if self._experts else None)

    def _clip_gradients(self, *_: object) -> None:
        self._own_norm = clip_gradients(self._trained, self._clip, self._mesh.group(*MODEL_AXES))
