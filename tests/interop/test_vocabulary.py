"""The words of transformers, TRL and peft, checked against those libraries."""

import dataclasses
import math
import re
import shlex

import pytest

from pulse_train import EvalConfig, TrainConfig, UserError
from pulse_train.config.commands import ChatConfig, ExportConfig, InspectConfig
from pulse_train.config.options import explicit
from pulse_train.interop.parsing import parse
from pulse_train.interop.vocabulary.settings import Settings
from pulse_train.interop.vocabulary.terms import Verdict
from pulse_train.interop.vocabulary.translation import (
    ACCEPTED,
    AXOLOTL,
    LLAMA_FACTORY,
    OPTIONS,
    translate,
)


def parsed(line, notes=None):
    words = ["--model", "m", *shlex.split(line)]
    return parse(TrainConfig, words, "train", note=([] if notes is None else notes).append)


def refusal(line):
    with pytest.raises(UserError) as error:
        parsed(line)
    return str(error.value)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "run.yaml").write_text(text)
        return str(tmp_path / "run.yaml")

    return write


@pytest.mark.parametrize(
    "name",
    [
        *("trl.SFTConfig", "trl.DPOConfig", "trl.KTOConfig", "trl.ModelConfig"),
        *("trl.ScriptArguments", "peft.LoraConfig"),
    ],
)
def test_every_field_of_a_library_is_known_and_its_default_is_accepted(name):
    package, _, kind = name.partition(".")
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(getattr(__import__(package), kind))
    }
    assert [key for key in defaults if ACCEPTED.term(key) is None] == []
    # Without it, the defaults for LoRA would have to go.
    defaults |= {"use_peft": True}
    verdicts = {key: translate(ACCEPTED, Settings(defaults), key).verdict for key in defaults}
    accepted = (Verdict.SAME, Verdict.IDLE, Verdict.DIFFERS)
    batch = {"per_device_train_batch_size", "gradient_accumulation_steps"}
    assert {key for key in defaults if verdicts[key] not in accepted} == batch & set(defaults)


@pytest.mark.parametrize(
    "line",
    [
        "--learning_rate 3e-4 --max_steps 40 --num_train_epochs 7 --warmup_steps 0.25 "
        "--save_steps 0.26 --logging_steps 3 --eval_strategy steps --adam_epsilon=1e-6",
        "--learning-rate=1e-5 --max-steps 90 --warmup-steps 7 --save-steps 20 --logging-steps .1 "
        "--eval-strategy steps --eval-steps 0.5 --adam-epsilon 1e-7 --max-grad-norm 0.3",
    ],
)
def test_a_command_line_means_what_it_means_to_transformers(line, tmp_path):
    from transformers import HfArgumentParser, TrainerState, TrainingArguments

    line += f" --output_dir {tmp_path} --use_cpu True --bf16 False --full_determinism no"
    (theirs,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(line.split())
    state, ours = TrainerState(), parsed(line)
    state.compute_steps(theirs, theirs.max_steps)
    warm_up = ours.lr_warmup_iters or math.ceil(ours.lr_warmup_fraction * ours.train_iters)
    assert (ours.train_iters, ours.epochs) == (theirs.max_steps, None)
    assert warm_up == theirs.get_warmup_steps(theirs.max_steps)
    assert (ours.save_interval, ours.log_interval) == (state.save_steps, state.logging_steps)
    assert ours.eval_interval == state.eval_steps
    assert (ours.lr, ours.adam_eps) == (theirs.learning_rate, theirs.adam_epsilon)
    assert (ours.clip_grad, ours.save) == (theirs.max_grad_norm, theirs.output_dir)
    assert (ours.bf16, ours.deterministic_mode) == (theirs.bf16, theirs.full_determinism)


def test_use_peft_brings_the_adapter_of_trl():
    from trl import ModelConfig

    theirs, ours = ModelConfig(lora_r=64), parsed("--use_peft --lora_r 64")
    assert (ours.lora_rank, ours.lora_alpha) == (64, theirs.lora_alpha)
    assert ours.lora_dropout == theirs.lora_dropout
    assert parsed("--use_peft").lora_rank == ModelConfig().lora_r


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max_steps -1 --num_train_epochs 2.5", "--epochs 2.5"),
        (
            "--bf16 True --fp16=false --gradient_checkpointing",
            "--bf16 --no-fp16 --checkpoint-activations",
        ),
        ("--no_gradient_checkpointing --report_to none", "--no-checkpoint-activations"),
        ("--warmup_ratio 0.1 --warmup_steps 0", "--lr-warmup-fraction 0.1"),
        ("--warmup_ratio 0.1 --warmup_steps 5", "--lr-warmup-iters 5"),
        ("--lr_scheduler_type constant --warmup_steps 5", "--lr-decay-style constant"),
        (
            """--lr 1e-3 --lr_scheduler_type cosine_with_min_lr
            --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'""",
            "--lr 1e-3 --lr-decay-style cosine --min-lr 1e-4",
        ),
        (
            "--save_strategy no --save_steps 5 --eval_strategy no",
            "--save-interval 0 --eval-iters 0",
        ),
        ("--max_length 64", "--seq-length 64 --overlong truncate"),
        ("--max_length 64 --overlong drop", "--seq-length 64 --overlong drop"),
        ("--max_length 64 --packing --packing_strategy bfd_split", "--seq-length 64"),
        (
            "--max_length 64 --loss_type sigmoid --beta .2",
            "--seq-length 64 --objective dpo --beta .2",
        ),
        ("--use_peft false --lora_r 8", ""),
        (
            "--r 4 --target_modules q_proj v_proj",
            "--lora-rank 4 --lora-alpha 8 --lora-target-modules q_proj v_proj",
        ),
        ("--load_in_4bit", "--quantize nf4 --no-double-quant"),
        ("--load_in_4bit --use_bnb_nested_quant", "--quantize nf4 --double-quant"),
        ("--dtype bfloat16 --fp16", "--fp16"),
        ("--deepspeed zero.json", "--deepspeed-config zero.json"),
        ("--completion_only_loss False", "--train-on all"),
        ("--dataset_text_field body --field a=input", "--field a=input body=text"),
        (
            "--dataset_name o/n --dataset_config en --eval_strategy steps --dataset_test_split dev",
            "--data-path hf:o/n:en@train --valid-data-path hf:o/n:en@dev",
        ),
        (
            "--dataset_name o/n --eval_strategy steps --split 9,1",
            "--data-path hf:o/n@train --split 9,1",
        ),
    ],
)
def test_their_flags_give_the_config_of_ours(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_a_flag_wins_over_the_file_in_either_vocabulary(file):
    path = file("learning_rate: 1e-3\nepochs: 2\nwarmup_ratio: 0.5\neval_strategy: no\nseed: 3")
    config = parsed(f"--config {path} --lr 1e-4 --max_steps 9 --lr-warmup-iters 2")
    expected = {"lr": 1e-4, "train_iters": 9, "lr_warmup_iters": 2, "eval_iters": 0, "seed": 3}
    assert explicit(config) == {"model": "m", **expected}
    assert "--learning_rate: --lr is set twice" in refusal("--lr 1 --learning_rate 2")


@pytest.mark.parametrize(
    ("line", "sequences", "sum_"),
    [
        (
            "--per_device_train_batch_size 2 --gradient_accumulation_steps 8 --packing",
            16,
            "2 .* 8 .* 1 ",
        ),
        ("--gradient_accumulation_steps 2 --nproc 4 --packing", 64, "8 .* 2 .* 4 "),
        ("--per_device_train_batch_size 6 --nproc 4 --context-parallel-size 2", 12, "6 .* 1 .* 2 "),
        ("--per_device_train_batch_size 8 --max_length 512", 8, "2 if they have 128 tokens"),
    ],
)
def test_a_batch_size_is_worked_out(line, sequences, sum_):
    message = refusal(line)
    assert re.search(sum_, message)
    assert message.endswith(f"write `--global-batch-size {sequences}`.")


def test_one_message_has_every_mistake_of_the_flags_and_the_file(file):
    path = file("colour: red\nuse_dora: true\nlr: fast\nmax_step: 3\nlora_target: all\nno: 1")
    message = refusal(
        f"--config {path} stray --bogus 1 2 --max_grad_norm high --optim sgd --seed x"
    )
    assert message.startswith("11 things must change:\n")
    for part in (
        *("run.yaml:1: unknown key colour.\n", "run.yaml:2: use_dora: pulse-train has no DoRA."),
        *(
            "run.yaml:3: --lr takes a number",
            "run.yaml:4: unknown key max_step. Did you mean max_steps?",
        ),
        *("lora_target. It is LLaMA-Factory's", "run.yaml:6: unknown key no.", "argument stray."),
        *("flag --bogus.", "--max_grad_norm: --clip-grad takes a number, not 'high'"),
        *("--optim: The only optimizer is AdamW. Leave it out.", "--seed takes a whole number"),
    ):
        assert part in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("lerning_rate", "learning_rate"), ("wieght_decay", "weight_decay"), ("modle", "model")],
        *[
            ("seq_len", "seq_length"),
            ("datapath", "data_path"),
            ("num_train_epoch", "num_train_epochs"),
        ],
        *[(name, None) for name in ("max_lr", "min_length", "adam_beta3", "lora_b", "fp8", "seq")],
        *[(name, None) for name in ("min_steps", "num_steps", "attention", "eval_batch", "lr_min")],
    ],
)
def test_only_a_slip_of_the_fingers_gets_a_suggestion(typed, meant):
    hint = re.search(r"Did you mean --(\S+)\?", refusal(f"--{typed} 1"))
    assert (hint and hint[1].replace("-", "_")) == meant


def test_one_note_tells_what_is_idle_what_differs_and_which_defaults_apply():
    notes = []
    parsed("--tf32 1 --hub_token SECRET --optim adamw_8bit --push_to_hub --max_steps 3", notes)
    (note,) = notes
    assert "Without effect here: --tf32, --hub_token.\n" in note
    assert "--optim: AdamW keeps its state in fp32" in note
    assert "--push_to_hub: Nothing is uploaded" in note
    assert "cosine decay (TRL: linear)" in note
    assert "epoch" not in note
    assert "SECRET" not in note
    parsed("--lr 1e-4 --bf16 true --deepspeed --report-to wandb", notes)
    assert notes == [note]
    parsed("--learning_rate 1e-4 --bf16 False", notes)
    assert "unless you give --fp32" in notes[1]


def test_a_command_that_does_not_train_takes_no_flag_in_silence():
    notes = []
    parse(ChatConfig, ["--model", "m", "--trust_remote_code"], "chat", note=notes.append)
    assert "Without effect here: --trust_remote_code." in notes[0]
    with pytest.raises(UserError, match="Unknown flag --use_peft"):
        parse(ChatConfig, ["--model", "m", "--use_peft"], "chat")


def test_the_commands_that_read_a_runs_file_read_their_words_too(file):
    path = file(
        "model_name_or_path: m\ndataset_name: o/n\nmax_length: 32\nlearning_rate: 1e-3\nuse_peft: "
        "true\nmax_steps: 5\nreport_to: none\ndeepspeed: zero.json"
    )
    for kind in (EvalConfig, InspectConfig):
        config = parse(kind, ["--config", path], "command", TrainConfig)
        assert (config.model, config.data_path, config.seq_length) == ("m", ["hf:o/n@train"], 32)
        with pytest.raises(UserError, match=r"flag --learning_rate\. It is a setting of `train`"):
            parse(kind, ["--config", path, "--learning_rate", "1"], "command", TrainConfig)
    assert config.train_iters == 5


def test_a_value_stays_the_users_text():
    words = ["--model_name_or_path", "m", "--prompt", "--no_wrap or not?", "--system=--a_b=c"]
    config = parse(ChatConfig, words, "chat")
    assert (config.prompt, config.instruction) == ("--no_wrap or not?", "--a_b=c")
    for words in (["--merge", "1"], ["1", "--merge", "True"], ["--merge=yes", "--", "1"]):
        config = parse(ExportConfig, words, "export")
        assert (config.checkpoint, config.merge) == ("1", True)


@pytest.mark.parametrize("tool", [ACCEPTED, AXOLOTL, LLAMA_FACTORY], ids=["trl", "axolotl", "lf"])
def test_no_value_of_any_setting_ends_in_a_traceback(tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = [
        True,
        False,
        0,
        -1,
        0.5,
        3,
        "",
        "x",
        "a\0b",
        [],
        ["x"],
        [[1]],
        {"a": 1},
        [{"path": 1}],
    ]
    values += [[{"path": "x", "type": {}, "roles": 1, "data_files": {"train": 2}}], math.inf]
    for value in values:
        together = Settings(dict.fromkeys(tool.terms, value))
        for name in tool.terms:
            for settings in (together, Settings({name: value})):
                assert translate(tool, settings, name).values.keys() <= OPTIONS.keys()


@pytest.mark.parametrize(
    ("keys", "line", "remark"),
    [
        ("lora_rank: 8", "--use_peft false", "lora_rank must go too"),
        ("lora_rank: 8\nquantize: nf4", "--load_in_4bit false", "quantize must go too"),
        ("lr: 1e-3\nlr_scheduler_kwargs: {min_lr_rate: 0.1}", "--learning_rate 1e-4", "twice"),
        ("seed: 1", f"--dataset_name {__file__} --dataset_train_split 'train[:3]'", "All of"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(file, keys, line, remark):
    assert remark in refusal(f"--config {file(keys)} {line}")
