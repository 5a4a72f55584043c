"""The public `Trainer` on one process: its results, its refusals and its checkpoints."""

import gc
import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

from pulse_train import TrainConfig, Trainer, TrainingError, UserError, train
from tests.support.models import make_model, reference_model
from tests.support.own_loop import RECORDS, without_data
from tests.support.preferences import random_pairs
from tests.support.runs import column, exported, state

QUESTIONS = [{"prompt": "how hot", "completion": "very hot"}, {"text": "the word of the time"}]


@pytest.fixture
def make(tiny):
    return lambda **changes: Trainer(TrainConfig(**without_data(tiny) | changes))


def token_log_probs(model, sample):
    ids = torch.from_numpy(sample.token_ids)
    every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return every[torch.from_numpy(sample.supervised[1:])]


def gradient_norm(model, loss):
    loss.backward()
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def test_importing_it_imports_no_torch():
    code = "import sys; from pulse_train import Trainer; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_log_probs_name_the_tokens_and_which_are_supervised(make, tiny):
    with make() as trainer:
        (reply,), (text,) = trainer.log_probs(QUESTIONS)
    decode = AutoTokenizer.from_pretrained(tiny["model"]).decode
    assert "very hot" in decode(reply.token_ids[reply.supervised])
    assert "how hot" in decode(reply.token_ids[~reply.supervised])
    assert "the word of the time" in decode(text.token_ids)
    assert np.isnan(reply.log_probs[0]) and np.isfinite(reply.log_probs[1:]).all()


def test_sampled_tokens_have_the_log_probabilities_of_transformers(make, tiny):
    prompts = ["how hot", QUESTIONS[0], QUESTIONS[1]]
    with make() as trainer:
        groups = trainer.sample(prompts, num_generations=2, max_completion_length=5, top_k=20)
    assert groups[0][0].prompt_ids == groups[1][0].prompt_ids
    assert len({tuple(reply.ids) for group in groups for reply in group}) == 6
    model = reference_model(tiny["model"])
    for reply in (reply for group in groups for reply in group):
        ids = torch.tensor(reply.prompt_ids + reply.ids)
        every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert reply.log_probs == pytest.approx(every[-len(reply.ids) :].tolist(), abs=1e-4)


def test_draws_change_with_the_seed_and_the_step_and_a_refusal_leaves_the_trainer_open(make):
    with make() as trainer:

        def drawn(**settings):
            return trainer.sample(["how hot"], max_completion_length=8, **settings)[0][0]

        first = drawn()
        assert drawn().ids == first.ids != drawn(seed=1).ids
        assert drawn(stop=first.text[-1]).text == first.text.partition(first.text[-1])[0]
        with pytest.raises(UserError, match=r"prompts\[1\]: the prompt has \d+ tokens"):
            trainer.sample(["a", "the word " * 999])
        trainer.forward_backward(QUESTIONS)
        trainer.optim_step(0.0)
        assert drawn().ids != first.ids


def test_two_uneven_calls_weigh_every_token_the_same(make, tiny):
    with make() as trainer:
        samples = [sample for (sample,) in trainer.log_probs(RECORDS[:8])]
        outputs = [trainer.forward_backward(part) for part in (RECORDS[:1], RECORDS[1:8])]
        update = trainer.optim_step(1e-3)
    model = reference_model(tiny["model"])
    each = [token_log_probs(model, sample) for sample in samples]
    loss = -torch.cat(each).mean()
    assert outputs[0].loss == pytest.approx(-each[0].mean().item(), rel=1e-5)
    assert [output.supervised_tokens for output in outputs] == [
        len(each[0]),
        sum(map(len, each[1:])),
    ]
    assert (update.iteration, update.lr) == (1, 1e-3)
    assert update.loss == pytest.approx(loss.item(), rel=1e-5)
    assert update.grad_norm == pytest.approx(gradient_norm(model, loss), rel=1e-4)


def test_an_own_loss_is_a_mean_over_the_examples_of_all_calls(make, tiny):
    with make() as trainer:
        samples = [sample for (sample,) in trainer.log_probs(RECORDS[:5])]
        trainer.forward_backward(RECORDS[:4], loss=lambda reply: reply.log_probs.mean() ** 2)
        with pytest.raises(UserError, match=r"over examples.*over tokens"):
            trainer.forward_backward(RECORDS[4:5])
        trainer.forward_backward(RECORDS[4:5], loss=lambda reply: reply.log_probs.mean() ** 2)
        update = trainer.optim_step()
    model = reference_model(tiny["model"])
    loss = sum(token_log_probs(model, sample).mean() ** 2 for sample in samples) / 5
    assert update.loss == pytest.approx(loss.item(), rel=1e-5)
    assert update.grad_norm == pytest.approx(gradient_norm(model, loss), rel=1e-4)


def test_misuse_is_named_and_leaves_the_trainer_usable(make, tmp_path):
    long = {"text": "the word " * 300}
    with make() as trainer:
        for records, message in [
            ([RECORDS[0], {"nonsense": 1}], r"records\[1\]: .*Fix the record"),
            ([RECORDS[0], RECORDS[1], long], r"records\[2\]: it has \d+ tokens.*Raise seq_length"),
            ([{"messages": [{"role": "user", "content": "hi"}]}], r"records\[0\]: "),
            ([{"text": object()}], r"records\[0\]: text is not text"),
            (["text"], r"records\[0\]: the row is a str"),
            (RECORDS[0], "records takes .* a list of dicts.*single record in a list"),
            ([], "records is empty"),
        ]:
            with pytest.raises(UserError, match=message):
                trainer.forward_backward(records)
        with pytest.raises(UserError, match="must return a tensor"):
            trainer.forward_backward(QUESTIONS, loss=lambda reply: 1.0)
        with pytest.raises(UserError, match=r"no_grad.*log_probs"), torch.no_grad():
            trainer.forward_backward(QUESTIONS)
        with pytest.raises(UserError, match=r"no gradient.*forward_backward"):
            trainer.optim_step()
        with pytest.raises(UserError, match="no reference model"):
            trainer.log_probs(QUESTIONS, reference=True)
        with pytest.raises(UserError, match="save="):
            trainer.save()
        with pytest.raises(UserError, match="Another Trainer"):
            make()
        with pytest.raises(UserError, match="Another Trainer"):
            train(TrainConfig(model="any", save=tmp_path), train_data=RECORDS)
        trainer.forward_backward(QUESTIONS)
        with pytest.raises(UserError, match="lr takes a number"):
            trainer.optim_step(math.nan)
        assert trainer.optim_step().iteration == trainer.iteration == 1
    with pytest.raises(UserError, match="is closed"):
        trainer.log_probs(QUESTIONS)
    trainer.close()


@pytest.mark.parametrize(
    ("changes", "records"),
    [
        ({"hidden_dropout": 0.1}, RECORDS),
        ({"objective": "dpo", "lora_rank": 4, "modules_to_save": ["none"]}, random_pairs(9)),
        ({"objective": "kto"}, random_pairs(9)),
    ],
    ids=["sft", "dpo-lora", "kto"],
)
def test_a_resumed_loop_is_the_one_that_never_stopped(make, tmp_path, changes, records):
    def loop(save, until):
        with make(save=save, **changes) as trainer:
            for step in range(trainer.iteration, until):
                trainer.forward_backward(records[step : step + 2])
                with pytest.raises(UserError, match="middle of a step"):
                    trainer.save()
                trainer.forward_backward(records[step + 2 : step + 6])
                trainer.optim_step()
            assert trainer.save().name == f"iter_{until:07d}"
        return save

    whole = loop(tmp_path / "whole", 3)
    loop(tmp_path / "broken", 1)
    broken = loop(tmp_path / "broken", 3)
    assert column(broken, "loss") == column(whole, "loss")
    torch.testing.assert_close(state(broken), state(whole), atol=0, rtol=0)
    assert json.loads((broken / "run.json").read_text())["status"] == "stopped"


def test_ctrl_c_leaves_the_trainer_at_its_last_step(make, tiny, tmp_path):
    def interrupted(reply):
        signal.raise_signal(signal.SIGINT)
        return -reply.log_probs.mean()

    with make(save=tmp_path / "run") as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.forward_backward(QUESTIONS[:1], loss=interrupted)
        assert trainer.save().name == "iter_0000000"
        trainer.export(tmp_path / "model")
        # The second Ctrl-C comes with the second example.
        with pytest.raises(KeyboardInterrupt):
            trainer.forward_backward(QUESTIONS, loss=interrupted)
        with pytest.raises(UserError, match="is closed"):
            trainer.save()
    torch.testing.assert_close(exported(tmp_path / "model"), exported(tiny["model"]))


def test_a_step_that_is_not_finite_is_never_saved(make, tmp_path):
    with make(save=tmp_path) as trainer:
        trainer.forward_backward(QUESTIONS, loss=lambda reply: reply.log_probs.sum() * math.inf)
        with pytest.raises(TrainingError, match=r"not finite.*records\[0\]"):
            trainer.optim_step()
        with pytest.raises(UserError, match="is closed"):
            trainer.save()


def test_a_forgotten_trainer_frees_its_run_directory(make, tmp_path):
    make(save=tmp_path).save()
    gc.collect()
    with make(save=tmp_path, train_iters=None, lr_warmup_iters=2) as trainer:
        rates = []
        for _ in range(4):
            trainer.forward_backward(QUESTIONS)
            rates.append(trainer.optim_step().lr)
    assert rates == [5e-3, 1e-2, 1e-2, 1e-2]


def test_the_export_keeps_what_the_template_has_learned_before_a_restart(tiny, tmp_path):
    """The template has no place for a system message, so training puts it before the question."""
    model = make_model(tmp_path / "base")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    roles = {"system": "be brief", "user": "how hot", "assistant": "very"}
    messages = [{"role": role, "content": text} for role, text in roles.items()]
    config = TrainConfig(**without_data(tiny) | {"model": model, "save": tmp_path / "run"})
    with Trainer(config) as trainer:
        with pytest.raises(UserError, match="speaker-tagged"):
            trainer.forward_backward(RECORDS)
        trainer.save()
        trainer.forward_backward([{"messages": messages}])
        trainer.optim_step()
        trainer.save()
    with Trainer(config) as trainer:
        trainer.forward_backward([{"messages": messages[1:]}])
        trainer.optim_step()
        tokenizer = AutoTokenizer.from_pretrained(trainer.export(tmp_path / "model"))
    assert "be brief" in tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_dataset_gives_the_tokens_of_the_records_that_it_was_made_of(make):
    def calling(arguments):
        call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "how hot"}, reply]}

    calls = [calling({"city": "Lima"}), calling({"days": 2})]
    classes = [{"prompt": "how hot", "completion": name} for name in ("warm", "cold")]
    with make() as trainer:

        def tokens(records):
            return [sample.token_ids.tolist() for (sample,) in trainer.log_probs(records)]

        assert tokens(Dataset.from_list(calls).select([1, 0])) == tokens(calls[::-1])
        assert tokens(Dataset.from_list(calls).with_format("pandas")) == tokens(calls)
        numbered = Dataset.from_list(classes).class_encode_column("completion")
        assert tokens(numbered) == tokens(classes)


def test_autocast_around_the_loop_changes_nothing(make):
    def steps(autocast):
        trainer = make(lora_rank=4, modules_to_save=["none"])
        with trainer, torch.autocast("cpu", enabled=autocast):
            trainer.forward_backward(QUESTIONS)
            return trainer.optim_step()

    assert steps(autocast=True) == steps(autocast=False)


def test_relative_paths_outlast_a_change_of_directory(make, tmp_path, monkeypatch):
    make_model(tmp_path / "base")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with make(model="base", save="run", objective="dpo") as trainer:
        monkeypatch.chdir("elsewhere")
        trainer.forward_backward(random_pairs(2))
        trainer.optim_step()
        assert trainer.save() == tmp_path / "run/checkpoints/iter_0000001"
        assert trainer.export("model") == tmp_path / "elsewhere/model"
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["model"]


def test_an_export_cannot_take_the_place_of_a_checkpoint(make, tmp_path):
    with make(save=tmp_path) as trainer:
        for folder in ("checkpoints", "checkpoints/iter_0000000", "reference"):
            with pytest.raises(UserError, match="keeps its own files"):
                trainer.export(tmp_path / folder)
        assert trainer.save().name == "iter_0000000"


def test_a_model_in_place_of_the_config_is_named(tiny):
    for model in (tiny["model"], "Qwen/Qwen3-0.6B"):
        with pytest.raises(UserError, match=r"TrainConfig\(model="):
            Trainer(model)


def test_a_loop_resumes_with_more_room_but_not_with_another_seed(make, tmp_path):
    with make(save=tmp_path, seq_length=64) as trainer:
        trainer.forward_backward(QUESTIONS)
        trainer.optim_step()
        trainer.save()
    with make(save=tmp_path, seq_length=128, global_batch_size=3) as trainer:
        assert trainer.iteration == 1
    with pytest.raises(UserError, match="--seed"):
        make(save=tmp_path, seed=5)


def test_a_loop_and_train_take_over_from_each_other_only_if_allowed(make, tiny, tmp_path):
    def built_in(**changes):
        config = TrainConfig(**without_data(tiny) | changes, save=tmp_path)
        return train(config, train_data=RECORDS, loss=lambda reply: -reply.log_probs.mean())

    built_in(train_iters=1)
    with pytest.raises(UserError, match=r"written by `train`.*allow_data_change"):
        make(save=tmp_path)
    with make(save=tmp_path, allow_data_change=True) as trainer:
        trainer.forward_backward(QUESTIONS)
        assert trainer.optim_step().iteration == 2
        trainer.save()
    with pytest.raises(UserError, match=r"written by a Trainer.*allow_data_change"):
        built_in()
    built_in(allow_data_change=True)
    assert column(tmp_path, "iteration") == [1, 2, 3]


def test_the_model_card_has_no_setting_that_the_loop_overrides(make, tmp_path):
    with make() as trainer:
        trainer.forward_backward(QUESTIONS)
        trainer.optim_step(lr=1e-4)
        card = (trainer.export(tmp_path / "model") / "README.md").read_text()
    assert "`--weight-decay`" in card and "A Python program chose" in card
    assert "`--lr`" not in card and "`--global-batch-size`" not in card
