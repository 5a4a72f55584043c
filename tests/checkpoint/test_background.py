"""Checkpoints that are written while training goes on. Gates fix the order of the two threads."""

import errno
import os
import threading
import time
from pathlib import Path

import pytest

from pulse_train import TrainConfig, TrainingError
from pulse_train.checkpoint import background
from pulse_train.checkpoint import format as checkpoint_format
from pulse_train.checkpoint.format import Checkpoint
from pulse_train.checkpoint.manager import checkpoints_in, folder_for
from pulse_train.distributed.host_memory import free_host_memory
from pulse_train.distributed.world import join_world
from pulse_train.engine.engine import Engine
from pulse_train.interop.parsing import parse
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_run, column, flags, train_on_rank


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the other thread has not come"
        time.sleep(0.005)


def gated(settings, before_write=lambda step: None, before_step=lambda step: None):
    """Train with hooks before this rank's file and before each step. Tell who wrote each step."""
    write, take, steps, writers = checkpoint_format.write_file, Engine.accumulate, [], {}

    def write_file(path, chunks):
        if path.name.startswith("rank-"):
            step = int(path.parent.stem[5:])
            here = threading.current_thread() is threading.main_thread()
            writers[step] = "training" if here else "background"
            before_write(step)
        return write(path, chunks)

    def step(*arguments, **options):
        steps.append(len(steps) + 1)
        before_step(steps[-1])
        return take(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint_format, "write_file", write_file)
        patch.setattr(Engine, "accumulate", step)
        train_on_rank(settings)
    return writers


def listing(save):
    return sorted(os.listdir(Path(save, "checkpoints")))


def train_past_held_writes(settings):
    """The write of step 3 starts after step 4, and step 5 waits for its commit. So with step 6."""
    begun, save = set(), settings["save"]

    def before_step(step):
        begun.add(step)
        if step in (5, 8):
            until(folder_for(save, step - 2).exists)

    return gated(settings, lambda step: step == 9 or until(lambda: step + 2 in begun), before_step)


def train_both_ways(settings, folder):
    held = train_past_held_writes(settings | {"save": folder / "held"})
    return held, gated(settings | {"save": folder / "waited", "async_save": False})


def check_both_ways(folder, held, waited):
    assert held == {3: "background", 6: "background", 9: "training"}
    assert waited == dict.fromkeys([3, 6, 9], "training")
    assert_same_run(folder / "held", folder / "waited", tolerance=0)
    for step in (3, 6):
        ours, theirs = (Checkpoint(folder_for(folder / name, step)) for name in ("held", "waited"))
        ours.verify()
        for key in ("version", "files", "pieces", "progress", "optimizer"):
            assert ours.manifest.as_stored()[key] == theirs.manifest.as_stored()[key]


def test_a_late_write_has_the_bytes_of_its_own_step_and_commits_within_a_step(tiny, tmp_path):
    settings = tiny | {"train_iters": 9, "save_interval": 3, "eval_interval": 2}
    check_both_ways(tmp_path, *train_both_ways(settings, tmp_path))


def on_two_ranks(settings, folder):
    """Several runs in one pair of processes, which are slow to start."""
    with join_world(TrainConfig(**settings)) as world:
        return three_trials(settings, folder, world.rank)


def three_trials(settings, folder, rank):
    found = {"both": train_both_ways(settings | {"zero": 2}, folder)}
    with pytest.MonkeyPatch.context() as patch:
        # Half of this holds the share of one rank, but not those of both.
        size = (folder_for(folder / "held", 3) / "rank-00000.safetensors").stat().st_size
        patch.setattr(background, "free_host_memory", lambda: 3 * size)
        found["short"] = gated(settings | {"save": folder / "short", "train_iters": 4, "zero": 2})

    def before_write(step):
        if step == 6 and rank == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def before_step(step):
        if step == 7:
            # A task after the write ends only when the write has.
            (writer,) = writers
            writer._thread.submit(int).result()

    writers, start = set(), background.BackgroundWriter.start
    background.BackgroundWriter.start = lambda self, *rest: (writers.add(self), start(self, *rest))
    with pytest.raises(TrainingError) as error:
        gated(
            settings | {"save": folder / "full", "save_total_limit": 1}, before_write, before_step
        )
    return found | {"error": str(error.value)}


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return folder, on_ranks(2, on_two_ranks, tiny | {"train_iters": 9, "save_interval": 3}, folder)


def test_the_ranks_threads_commit_among_themselves(pair):
    folder, ranks = pair
    for found in ranks:
        check_both_ways(folder, *found["both"])


def test_the_ranks_of_a_host_count_their_memory_together(pair):
    assert [found["short"] for found in pair[1]] == [{3: "training", 4: "training"}] * 2


def test_a_full_disk_on_one_rank_stops_all_after_the_next_step(pair):
    save = pair[0] / "full"
    for found in pair[1]:
        assert found["error"].startswith("rank 1: Cannot write the checkpoint")
        assert "iter_0000006: No space left on device" in found["error"]
    assert column(save, "iteration")[-1] <= 7
    assert listing(save) == ["iter_0000003"]
    Checkpoint(folder_for(save, 3)).verify()


def test_the_best_checkpoint_stays_until_a_better_one_is_whole(tiny, tmp_path):
    begun, seen = set(), {}

    def before_write(step):
        if step < 3:
            until(lambda: step + 1 in begun)
        seen[step] = listing(tmp_path)

    settings = tiny | {"save": tmp_path, "eval_interval": 1, "save_total_limit": 1}
    settings |= {"valid_data_path": tiny["data_path"], "load_best_model_at_end": True}
    writers = gated(settings | {"exit_interval": 3, "eval_iters": 1}, before_write, begun.add)
    assert writers == {1: "background", 2: "background", 3: "training"}
    assert seen[2] == ["iter_0000001", "iter_0000002.partial"]
    # The stop has waited for the write before its own.
    assert seen[3] == ["iter_0000002", "iter_0000003.partial"]
    assert Checkpoint(checkpoints_in(tmp_path)[-1]).manifest.progress.best == 3


@pytest.mark.parametrize(
    ("error", "left"), [(ZeroDivisionError, ["iter_0000001"]), (KeyboardInterrupt, [])]
)
def test_a_crash_waits_for_the_write_and_a_second_ctrl_c_gives_it_up(
    tiny, tmp_path, monkeypatch, error, left
):
    closing, close = [], background.BackgroundWriter.close

    def noted_close(self, cancel=False):
        closing.append(self._cancelled if cancel else None)
        return close(self, cancel)

    def before_step(step):
        if step == 2:
            raise error

    def before_write(_):
        until(lambda: closing and (closing[0] is None or closing[0].is_set()))

    monkeypatch.setattr(background.BackgroundWriter, "close", noted_close)
    with pytest.raises(error):
        gated(tiny | {"save": tmp_path, "save_interval": 1}, before_write, before_step)
    assert listing(tmp_path) == left


@pytest.mark.parametrize("cause", ["free memory", "refuses"])
def test_without_memory_training_waits_and_says_so_once(tiny, tmp_path, monkeypatch, capfd, cause):
    def refuse(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    if cause == "refuses":
        monkeypatch.setattr(background, "Snapshot", refuse)
    else:
        monkeypatch.setattr(background, "free_host_memory", lambda: 1000)
    writers = gated(tiny | {"save": tmp_path, "save_interval": 1, "train_iters": 3})
    assert writers == dict.fromkeys([1, 2, 3], "training")
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "Training waits" in line]
    assert cause in line


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_free_memory_is_what_a_jobs_limit_leaves(tmp_path, line, folder, limit, usage, prefix):
    group = tmp_path / "sys/fs/cgroup" / folder
    for path, text in {
        tmp_path / "proc/self/cgroup": line,
        group / limit: "9000",
        group / usage: "7000",
        group / "memory.stat": f"anon 6500\n{prefix}active_file 100\n{prefix}inactive_file 400\n",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert free_host_memory(tmp_path) == 2500


@pytest.mark.parametrize(("word", "value"), [("--async-save", True), ("--no-async-save", False)])
def test_megatrons_flag_and_its_opposite(tiny, word, value):
    assert parse(TrainConfig, [*flags(tiny), word], "train").async_save is value
