"""A `Run` together with the engine whose weights it stores, as the training loop uses them."""

from pathlib import Path

from torch import nn

from pulse_train.data.templates.base import Template
from pulse_train.distributed.device import keep_freed_memory
from pulse_train.engine.engine import Engine
from pulse_train.model.placement import WeightSource
from pulse_train.replies import LossFunction
from pulse_train.run.run import Run
from pulse_train.trainer.setup import RunSetup


class RunOnEngine:
    def __init__(
        self,
        setup: RunSetup,
        template: Template | None,
        data_fingerprint: str | None,
        loss_function: LossFunction | None = None,
    ) -> None:
        self.setup, self.config, self.world = setup, setup.config, setup.mesh.world
        self.run = run = Run(
            setup.resolved,
            self.world,
            setup.directory,
            setup.resume,
            setup.model_source,
            setup.model_config,
            template,
            data_fingerprint,
            loss_function,
        )
        self.progress, self.directory = run.progress, run.directory
        self.saving, self.remark_on = run.saving, run.final.remark_on

    def start(self, model: nn.Module) -> None:
        self.engine = Engine(model, self.config, self.setup.settings, self.setup.mesh)
        self.run.restore(self.engine)
        if self.world.device.type == "cpu":
            keep_freed_memory()

    def begin(self) -> None:
        self.run.begin(self.setup.settings, self.setup.kernels, self.setup.gpu_memory)

    def load_weights(self, other: WeightSource | None = None) -> None:
        self.run.load_weights(self.engine, other)

    def after_step(self) -> None:
        self.run.after_step(self.engine)

    def save(self, background: bool = False) -> None:
        self.run.save(self.engine, background)

    def load_final_weights(self) -> int:
        return self.run.final.load_weights(self.engine)

    def export(self, iteration: int) -> Path | None:
        return self.run.final.export(iteration)
