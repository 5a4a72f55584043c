"""What stock transformers makes of the exported folder."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulse_train import EvalConfig, TrainConfig, UserError, evaluate, train
from pulse_train.checkpoint import export
from pulse_train.cli import dispatch
from tests.support.dialogues import dialogue, write_jsonl
from tests.support.models import make_model, reference_model
from tests.support.runs import column, exported, planned_steps, run, state
from tests.support.tokenizers import KINDS


def assert_bit_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("variant", "dtype", "changes"),
    [
        ("llama3", torch.bfloat16, {}),
        ("qwen2", torch.float32, {"bf16": True}),
        ("qwen3", torch.float16, {"ranks": 4, "tp": 2, "zero": 3, "bf16": True}),
    ],
)
def test_export_after_zero_steps_is_bit_equal_to_the_input(tiny, tmp_path, variant, dtype, changes):
    model = make_model(tmp_path / "in", variant, dtype=dtype)
    run(tmp_path / "run", tiny, model=model, train_iters=0, **changes)
    assert_bit_equal(exported(tmp_path / "run" / "model"), exported(model))


def test_an_fp32_run_is_not_rounded_to_the_type_it_came_in(tiny, tmp_path):
    model = make_model(tmp_path / "in", dtype=torch.bfloat16)
    result = train(TrainConfig(**tiny | {"model": model, "save": tmp_path / "run"}))
    trained = {name: t for (kind, name), t in state(tmp_path / "run").items() if kind == "weight"}
    assert_bit_equal(exported(result.model), trained)
    assert AutoModelForCausalLM.from_pretrained(result.model).dtype == torch.float32


def test_the_export_command_writes_shards_that_transformers_loads(tiny, tmp_path, monkeypatch):
    result = train(TrainConfig(**tiny, save=tmp_path))
    monkeypatch.setattr(export, "SHARD_BYTES", 40_000)
    dispatch(["export", str(tmp_path), "--export-dtype", "bf16"])
    folder = tmp_path / "model_0000004"
    assert len(list(folder.glob("*.safetensors"))) > 2
    expected = reference_model(result.model).bfloat16().state_dict()
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)
    with pytest.raises(UserError, match="not empty"):
        dispatch(["export", str(tmp_path), "--output", str(folder)])


@pytest.mark.parametrize(("kind", "add_bos"), list(zip(KINDS, [False, True, False], strict=True)))
def test_an_overfitted_model_answers_and_stops_by_itself(tmp_path, capsys, kind, add_bos):
    turns = [("from user", "what time"), ("to user", "it is one"), ("from user", "how hot")]
    data = write_jsonl(tmp_path / "data.jsonl", [dialogue(*turns, ("to user", "not at all"))])
    model = make_model(tmp_path / "in", "llama2", kind)
    settings = {"model": str(model), "data_path": [data], "valid_data_path": [data], "lr": 1e-2}
    settings |= {"seq_length": 96, "global_batch_size": 1, "train_iters": 60}
    folder = train(TrainConfig(**settings, add_bos=add_bos, save=tmp_path / "run")).model

    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = ["Be brief.", "what time", "it is one", "how hot", "not at all"]
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
    if not add_bos:
        ((sample,), *_), _ = planned_steps(settings)
        assert tokenizer.apply_chat_template(messages)["input_ids"] == sample.ids.tolist()
    prompt = tokenizer.apply_chat_template(
        messages[:2], add_generation_prompt=True, return_tensors="pt"
    )
    assert prompt["input_ids"][0].tolist().count(tokenizer.bos_token_id) == add_bos
    output = reference_model(folder).generate(**prompt, max_new_tokens=50)[0]
    assert tokenizer.decode(output[prompt["input_ids"].shape[1] :]).strip() == "it is one</s>"

    (score,) = evaluate(EvalConfig(model=folder, data_path=[data]))
    assert score.loss == pytest.approx(column(tmp_path / "run", "loss", "eval.jsonl")[-1], abs=1e-5)
    capsys.readouterr()
    dispatch(["chat", "--model", str(folder), "--instruction", texts[0], "--prompt", texts[1]])
    assert capsys.readouterr().out == "it is one\n"
