"""`--sample-prompts`. The reference is transformers' greedy decoding of the exported model."""

import json
import shutil
import signal

import pytest
from peft import PeftModel
from transformers import AutoTokenizer

from pulse_train import TrainConfig, UserError, train
from pulse_train.cli import dispatch
from pulse_train.generation.decoder import Decoder
from tests.data.helpers import chat
from tests.support.dialogues import write_jsonl
from tests.support.models import make_model, reference_model
from tests.support.runs import assert_same_run, column, lines, run

LONG = "what time is it when they have one word for you and some other word for each of the"
DIALOGUES = [chat("how hot"), chat(LONG), chat(f"{LONG} a"), chat("a", "b", "to", system="of")]
MOST = 6


@pytest.fixture(scope="module")
def sampling(tiny, tmp_path_factory):
    """Two prompts share a prefix, and one is there twice."""
    records = [{"messages": messages} for messages in [*DIALOGUES, DIALOGUES[0]]]
    prompts = write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", records)
    return tiny | {"sample_prompts": str(prompts), "sample_max_new_tokens": MOST, "train_iters": 2}


def here(save, settings, **changes):
    train(TrainConfig(**settings | changes, save=save))
    return save


def replies(folder, iteration):
    found = lines(folder, "samples.jsonl")
    return [(each["reply"], each["ended"]) for each in found if each["iteration"] == iteration]


def generated(model, tokenizer, prompt):
    """`prompt` is a list of messages, or a text to continue."""
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    output = model.generate(**inputs, max_new_tokens=MOST, do_sample=False)
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    ended = ids[-1] == tokenizer.eos_token_id
    return tokenizer.decode(ids[: len(ids) - ended]).removeprefix(" "), ended


def expected(folder, prompts=(*DIALOGUES, DIALOGUES[0]), model=None):
    model, tokenizer = model or reference_model(folder), AutoTokenizer.from_pretrained(folder)
    return [generated(model, tokenizer, prompt) for prompt in prompts]


def test_replies_come_at_each_validation_and_leave_the_training_as_it_is(sampling, tmp_path):
    noisy = sampling | {"hidden_dropout": 0.1, "neftune_noise_alpha": 1, "eval_interval": 1}
    folder = here(tmp_path / "with", noisy)
    assert_same_run(folder, here(tmp_path / "without", noisy, sample_prompts=None), tolerance=0)
    assert not (tmp_path / "without/samples.jsonl").exists()
    assert column(folder, "iteration", "samples.jsonl") == [0] * 5 + [1] * 5 + [2] * 5
    assert replies(folder, 2) == expected(folder / "model") != replies(folder, 0)
    last = lines(folder, "samples.jsonl")[3]
    assert (last["file"], last["line"], last["prompt"]) == (sampling["sample_prompts"], 4, "to")
    assert last["version"] == 1


def test_tensor_and_pipeline_parallel_replies_are_those_of_the_export(sampling, tmp_path):
    folder = run(tmp_path, sampling, ranks=4, tp=2, pp=2, sequence_parallel=True)
    assert replies(folder, 2) == expected(folder / "model")


def test_so_are_those_of_divided_experts_with_a_rank_that_has_no_prompt(sampling, tmp_path):
    model = str(make_model(tmp_path / "in", "mixtral"))
    (prompts := tmp_path / "prompts.txt").write_text("how hot, and when\n")
    settings = sampling | {"model": model, "sample_prompts": str(prompts)}
    folder = run(tmp_path / "run", settings, ranks=2, expert_model_parallel_size=2)
    assert replies(folder, 2) == expected(folder / "model", [chat("how hot, and when")])


def test_so_are_those_of_a_quantized_adapter_under_zero_3_and_context_parallelism(
    sampling, tmp_path
):
    layout = {"ranks": 2, "zero": 3, "context_parallel_size": 2, "micro_batch_size": 4}
    folder = run(tmp_path / "run", sampling | layout, lora_rank=2, quantize="int8")
    dispatch(["export", str(folder), "--merge", "--output", str(tmp_path / "merged")])
    assert replies(folder, 2) == expected(tmp_path / "merged")


def test_an_adapter_on_the_head_continues_documents_without_a_validation_set(sampling, tmp_path):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": LONG}])
    (prompts := tmp_path / "prompts.txt").write_text("what time\n\nwhen\n")
    settings = sampling | {"data_path": [data], "valid_data_path": [], "sample_prompts": prompts}
    folder = here(tmp_path / "run", settings, lora_rank=2, lora_target_modules=["lm_head"], lr=0.1)
    model = PeftModel.from_pretrained(reference_model(sampling["model"]), folder / "model")
    assert replies(folder, 2) == expected(folder / "model", ["what time", "when"], model)
    assert column(folder, "line", "samples.jsonl") == [1, 3, 1, 3]


def test_a_reply_ends_with_its_turn_whatever_format_its_prompt_has(taught, tmp_path):
    question = taught.question
    pair = {"chosen": chat(question, "a"), "rejected": chat(question, "b")}
    records = [{"prompt": question}, {"instruction": question}, {"q": question}, pair]
    records += [{"prompt": chat(question)}, {"messages": chat(question, "not this")}]
    prompts = write_jsonl(tmp_path / "prompts.jsonl", records)
    settings = taught.settings | {"model": taught.model, "train_iters": 1, "lr": 1e-6}
    folder = here(tmp_path / "run", settings, sample_prompts=prompts, field=["q=prompt"])
    assert replies(folder, 0) == [(taught.answer, True)] * len(records)


def test_a_resumed_run_has_each_step_s_replies_once_even_if_a_signal_cut_them_short(
    sampling, tmp_path, monkeypatch
):
    settings = sampling | {"train_iters": 3, "eval_interval": 1, "save_interval": 1}
    wanted = (here(tmp_path / "whole", settings) / "samples.jsonl").read_text()
    folder, drawn, passes = tmp_path / "run", Decoder.drawn, []

    def signalling(decoder, *arguments):
        if column(folder, "iteration") == [1]:
            passes.append(signal.raise_signal(signal.SIGTERM))
        return drawn(decoder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "drawn", signalling)
        here(folder, settings, micro_batch_size=8)
    assert len(passes) == 1
    assert json.loads((folder / "run.json").read_text())["iteration"] == 1
    assert set(column(folder, "iteration", "samples.jsonl")) == {0}
    here(folder, settings, exit_interval=2)
    shutil.rmtree(folder / "checkpoints/iter_0000002")
    for _ in range(2):
        assert (here(folder, settings) / "samples.jsonl").read_text() == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is no file"),
        ("\n", "is empty"),
        ('{"prompt": "a"}\n{"prompt": \n', r"prompts:2: .*JSON"),
        ('{"prompt": "a"}\n{"ask": "a"}\n', r"prompts:2: .*--field"),
        ('{"prompt": " "}', "prompts:1: the prompt is empty"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "prompts:1: .*no turn to reply"),
        (f"a\n{LONG * 9}\n", r"prompts:2: the prompt has \d+ tokens, and --seq-length allows 96"),
        ("a\n" * 101, "more than 100 prompts"),
    ],
    ids=["absent", "empty", "broken", "unknown", "blank", "unasked", "long", "many"],
)
def test_a_faulty_file_is_refused_before_the_run_begins(tiny, tmp_path, content, message):
    if content is not None:
        (tmp_path / "prompts").write_text(content)
    with pytest.raises(UserError, match=f"^--sample-prompts: .*{message}"):
        here(tmp_path / "run", tiny, sample_prompts=tmp_path / "prompts")
    assert not (tmp_path / "run/run.json").exists()
