import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pulse_train.data.dataset.account import account
from pulse_train.data.tokenization.tokenizer import Tokenizer
from pulse_train.errors import UserError
from tests.data.helpers import (
    TOOLS,
    chat,
    prompt_ids,
    samples_of,
    says,
    text_of,
    tool_chat,
    trained_texts,
)
from tests.support.dialogues import dialogue, write_jsonl
from tests.support.tokenizers import KINDS, make_tokenizer

WORDS = "</s> <s> <unk> Instructions: User: Helper: Record: Command: Terminal: a b c"


@pytest.fixture(scope="module")
def by_words():
    """A tokenizer whose ids are the places in `WORDS`."""
    backend = Backend(models.WordLevel({w: id for id, w in enumerate(WORDS.split())}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    specials = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **specials))


@pytest.fixture(scope="module", params=[*KINDS, "SmolLM2"])
def each_tokenizer(request, hub_tokenizer):
    real = request.param == "SmolLM2"
    return hub_tokenizer() if real else Tokenizer(make_tokenizer(request.param))


@pytest.fixture
def one(load, tmp_path):
    def run(record, **options):
        return load(write_jsonl(tmp_path / "d.jsonl", [record]), **options)

    return run


EVERY_SPEAKER = dialogue(
    ("From User", "b"),
    ("helper TO NOTE", "c"),
    ("to terminal", "a b"),
    ("from terminal", "c"),
    ("to user", "a"),
    instruction="a",
)


def test_each_turn_is_its_tag_its_text_and_eos(one, by_words):
    [(ids, trained)] = samples_of(one(EVERY_SPEAKER, tokenizer=by_words).train)
    assert ids == [3, 9, 0, 4, 10, 0, 6, 11, 0, 7, 9, 10, 0, 8, 11, 0, 5, 9, 0]
    assert trained == [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("train_on", "expected"), [("last", [0] * 16 + [1] * 3), ("all", [0] + [1] * 18)]
)
def test_train_on_chooses_the_labels(one, by_words, train_on, expected):
    corpus = one(EVERY_SPEAKER, tokenizer=by_words, train_on=train_on).train
    assert corpus[0].trained.tolist() == expected


def test_the_last_matching_row_of_the_table_wins(one, by_words):
    record = dialogue(("from terminal to user", "a"), ("to user, from user", "b"), instruction="")
    assert one(record, tokenizer=by_words).train[0].ids.tolist() == [3, 0, 8, 9, 0, 5, 10, 0]


def test_pretrain_turns_have_no_tags_and_one_eos(one, by_words):
    record = dialogue(("Pretrain", "a b"), ("anyone", "c"))
    assert samples_of(one(record, tokenizer=by_words).train) == [([9, 10, 11, 0], [0, 1, 1, 1])]


def test_add_bos_puts_one_bos_first(one, by_words):
    data = one(dialogue(("to user", "b"), instruction="a"), tokenizer=by_words, add_bos=True)
    assert data.train[0].ids.tolist() == [1, 3, 9, 0, 5, 10, 0]
    assert (data.template.stop_ids, data.template.special_ids) == ([0], [0, 1])


def test_plain_text_starts_as_the_tokenizer_starts_it(one, each_tokenizer):
    expected = [*each_tokenizer.pretrained("the word")["input_ids"], each_tokenizer.eos_id]
    assert one({"text": "the word"}, tokenizer=each_tokenizer).train[0].ids.tolist() == expected


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_exported_template_gives_the_training_ids(load, tmp_path, each_tokenizer, add_bos):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "word"}]
    records = [
        *({"messages": chat("hot?", reply)} for reply in ("it is", " a", "\nb", "你好", "🙂", "")),
        {"messages": chat(" a ", "b\n", "c", "d", system="Be brief.")},
        {"messages": [says("user", parts), says("system", "Now stop."), says("assistant", "a")]},
        {"messages": tool_chat(reasoning_content="I should look."), "tools": TOOLS},
        {"messages": tool_chat('{"city": "Oslo"}')[1:], "tools": TOOLS * 2},
    ]
    data = load(write_jsonl(tmp_path / "d", records), tokenizer=each_tokenizer, add_bos=add_bos)
    each_tokenizer.pretrained.save_pretrained(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(data.template.jinja)
    stock = AutoTokenizer.from_pretrained(tmp_path / "model")
    for record, (ids, _) in zip(records, samples_of(data.train), strict=True):
        messages, more = record["messages"], {"tools": record.get("tools"), "return_dict": False}
        assert stock.apply_chat_template(messages, **more) == ids
        prompt = stock.apply_chat_template(messages[:-1], add_generation_prompt=True, **more)
        assert prompt == ids[: len(prompt)]
        assert text_of(prompt, each_tokenizer).endswith("Helper:")


def test_tools_reasoning_and_results_take_their_tags(one, tokenizer):
    record = {"messages": tool_chat(reasoning_content="Look."), "tools": TOOLS}
    assert text_of(one(record).train[0].ids.tolist(), tokenizer) == (
        f"Instructions: Be brief.\n\nYou can call these tools: {json.dumps([TOOLS[0]['function']])}"
        '</s>User: Is it hot?</s>Record: Look.</s>Command: {"name": "weather", "arguments": '
        '{"city": "北京"}}</s>Terminal: {"degrees": 31}</s>Helper: It is.</s>'
    )


def test_a_special_token_in_users_text_stays_text_and_is_counted(one, each_tokenizer):
    eos = each_tokenizer.pretrained.eos_token
    record = dialogue(("from user", f"a{eos}"), ("to user", f"{eos} b"), instruction=eos)
    corpus = one(record, tokenizer=each_tokenizer).train
    assert corpus[0].ids.tolist().count(each_tokenizer.eos_id) == 3
    assert [t.lstrip() for t in trained_texts(corpus[0], each_tokenizer)] == [
        f"Helper: {eos} b{eos}"
    ]
    assert account(corpus)["spelt_special_tokens"] == 3


def test_parse_special_tokens_keeps_turns_apart(one, by_words):
    record = dialogue(("from user", "a </s> b"), ("to user", "c </s>"), instruction="")
    [(ids, trained)] = samples_of(one(record, tokenizer=by_words, parse_special_tokens=True).train)
    assert ids == [3, 0, 4, 9, 0, 10, 0, 5, 11, 0, 0]
    assert trained == [0] * 7 + [1] * 4


def test_text_that_the_user_rendered_is_not_wrapped_again(one, by_words):
    options = {"tokenizer": by_words, "parse_special_tokens": True, "add_bos": True}
    assert one({"text": "<s>a b</s>"}, **options).train[0].ids.tolist() == [1, 9, 10, 0]
    pair = one({"prompt": "<s>a ", "completion": "b</s>"}, **options)
    assert samples_of(pair.train) == [([1, 9, 10, 0], [0, 0, 1, 1])]


@pytest.mark.parametrize("kind", KINDS)
def test_the_prompt_of_a_chat_is_a_prefix_of_training_even_with_special_tokens(one, kind):
    tokenizer, messages = Tokenizer(make_tokenizer(kind)), chat("say </s> now", "no", system="<s>")
    data = one({"messages": messages}, tokenizer=tokenizer)
    with pytest.raises(UserError, match="no chat template"):
        prompt_ids(tokenizer, messages)
    tokenizer.pretrained.chat_template = data.template.jinja
    prompt = prompt_ids(tokenizer, messages[:-1])
    assert prompt == data.train[0].ids.tolist()[: len(prompt)]
    assert text_of(prompt, tokenizer).endswith("Helper:")


def test_a_model_trained_with_the_pulse_template_goes_on_with_it(one):
    tokenizer, record = Tokenizer(make_tokenizer()), {"messages": tool_chat()}
    first = one(record, tokenizer=tokenizer, add_bos=True)
    tokenizer.pretrained.chat_template = first.template.jinja
    second = one(record, tokenizer=tokenizer)
    assert second.template.name == "pulse"
    assert samples_of(second.train) == samples_of(first.train)
