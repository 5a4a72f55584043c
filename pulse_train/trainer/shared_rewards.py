"""Rewards for a group of ranks: rank 0 computes each one once, and all ranks get the result."""

from collections.abc import Sequence
from typing import Self

from pulse_train.config.rewards import RewardOptions
from pulse_train.data.prompts.prompt import Prompt
from pulse_train.distributed.world import World
from pulse_train.rl.rewards import Group, ReplyReward, RewardFunction, Rewards, reward_names


class SharedRewards:
    """`Rewards` as a context manager. Every rank makes each call, with the same arguments."""

    def __init__(
        self, options: RewardOptions, world: World, functions: Sequence[RewardFunction] = ()
    ) -> None:
        self._options, self._world = options, world
        self.functions = functions
        self.names = reward_names(options, functions)
        self._rewards: Rewards | None = None

    def __bool__(self) -> bool:
        return bool(self.names)

    def __enter__(self) -> Self:
        with self._world.together():
            if self._world.rank == 0:
                self._rewards = Rewards(self._options, self.functions)
        return self

    def __exit__(self, *_: object) -> None:
        if self._rewards:
            self._rewards.close()

    def check(self, prompts: Sequence[Prompt]) -> None:
        with self._world.together():
            if self._rewards:
                self._rewards.check(prompts)

    def check_part(self, prompts: Sequence[Prompt]) -> None:
        with self._world.together():
            if self._rewards:
                self._rewards.check_part(prompts)

    def finish_check(self, file: str) -> None:
        with self._world.together():
            if self._rewards:
                self._rewards.finish_check(file)

    def score(
        self, groups: Sequence[Group], step: int = 0, total_steps: int = 0
    ) -> list[list[ReplyReward]]:
        results = []
        with self._world.together():
            if self._rewards:
                results = self._rewards.score(groups, step, total_steps)
        return self._world.broadcast(results)
