import json
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

import pulse_train
from pulse_train.cli import COMMANDS, dispatch
from pulse_train.launch.openmp import limit_spinning
from tests.support.runs import column, command, flags


def test_help_imports_nothing_heavy_and_leaves_out_idle_flags():
    script = (
        "import contextlib, sys\n"
        "from pulse_train.cli import COMMANDS, dispatch\n"
        "for words in [[], *map(str.split, COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        dispatch([*words, '--help'])\n"
        "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)\n"
    )
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(f"usage: pulse-train {name} " in text for name in COMMANDS)
    assert "--global-batch-size" in text
    assert "--num-layers" not in text


def test_help_opens_with_a_dozen_flags_and_lists_each_once(capsys):
    with pytest.raises(SystemExit):
        dispatch(["train", "--help"])
    text = capsys.readouterr().out
    first = text[text.index("\n  --") :].partition("\n\n")[0]
    listed, opening = (re.findall(r"^  (--[\w-]+)", each, re.MULTILINE) for each in (text, first))
    assert len(opening) == 12
    assert {"--model", "--data-path", "--save", "--lr", "--lora-rank"} < set(opening)
    assert len(listed) == len(set(listed)) > 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["merge-lora", "run.yml"], "Here it is `pulse-train export --merge`."),
        (["train", "--model", "m"], "--save is required"),
        (["train", "--config", "\x1b[2J.yaml"], "\\x1b[2J.yaml"),
        (["--local_rank=0", "train", "--bogus"], "Unknown flag --bogus"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(words, message):
    result = command(*words)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_a_mistake_on_several_ranks_is_still_one_message(tiny, tmp_path):
    words = flags(tiny | {"save": tmp_path, "nproc": 2, "data_path": [tmp_path / "gone\a.jsonl"]})
    result = command("train", *words)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "gone\\x07.jsonl" in result.stderr


def test_a_terminal_gets_a_bar_with_the_time_left(tiny, tmp_path):
    words = [sys.executable, "-m", "pulse_train", "train", *flags(tiny), "--save", tmp_path]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with subprocess.Popen(words, stdout=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # How a terminal says that it has closed.
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert re.search(r"4/4 \[\d\d:\d\d<00:00.*loss \d", screen.decode())
    assert b"consumed samples" not in screen


def test_eval_and_inspect_read_a_runs_config(tiny, tmp_path, capsys):
    pulse_train.train(pulse_train.TrainConfig(**tiny, from_scratch=True, save=tmp_path))
    config = ["--config", str(tmp_path / "config.yaml"), "--json"]
    capsys.readouterr()
    dispatch(
        [
            "eval",
            *config,
            "--model",
            str(tmp_path),
            "--valid-data-path",
            f"data={tiny['valid_data_path'][0]}",
        ]
    )
    trained_on, held_out = map(json.loads, capsys.readouterr().out.splitlines())
    assert held_out["loss"] == pytest.approx(column(tmp_path, "loss", "eval.jsonl")[-1], abs=1e-5)
    dispatch(["data", "inspect", *config])
    assert json.loads(capsys.readouterr().out)["samples"] == trained_on["samples"] == 24


def test_chat_reads_turns_from_standard_input_and_its_threads_spin_briefly(tiny, tmp_path):
    pulse_train.train(pulse_train.TrainConfig(**tiny, save=tmp_path))
    turns = "how hot\n/reset\nhow hot\n/exit\nnever read\n"
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_WAIT", "GOMP_"))}
    environ["OMP_DISPLAY_ENV"] = "VERBOSE"
    result = command("chat", "--model", tmp_path, "--max-new-tokens", 4, input=turns, env=environ)
    assert result.returncode == 0
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)) == {"10000"}
    half = len(result.stdout) // 2
    assert result.stdout[:half] == result.stdout[half:] != ""


@pytest.mark.parametrize("given", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "5"}])
def test_the_users_own_way_of_waiting_stays(given):
    environ = dict(given)
    limit_spinning(environ)
    assert environ == given


def test_the_public_api_is_what_was_promised():
    promised = {"EvalConfig", "Score", "TrainConfig", "TrainResult", "TrainingError", "UserError"}
    promised |= {"ModelSpec", "Reply", "Trainer", "evaluate", "packing_map", "train"}
    assert set(pulse_train.__all__) == promised
    assert all(callable(getattr(pulse_train, name)) for name in pulse_train.__all__)
