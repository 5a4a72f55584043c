"""Ways to look at a corpus, and records that several tests share."""

from itertools import groupby

from pulse_train.config.data import RecordOptions
from pulse_train.data.formats.detection import RecordParser
from pulse_train.data.templates.choice import choose_template


def samples_of(corpus):
    """`(ids, trained)` of each sample, as lists."""
    return [(corpus[i].ids.tolist(), corpus[i].trained.tolist()) for i in range(len(corpus))]


def text_of(ids, tokenizer):
    """The text of `ids`. An EOS goes first, or a SentencePiece decoder would strip a space."""
    pretrained = tokenizer.pretrained
    text = pretrained.backend_tokenizer.decode([tokenizer.eos_id, *ids], skip_special_tokens=False)
    return text.removeprefix(pretrained.eos_token)


def prompt_ids(tokenizer, messages, arguments=None):
    """The tokens that `chat` gives a model with this tokenizer."""
    options = RecordOptions(template="chat", chat_template_kwargs=arguments)
    conversation = RecordParser(options, tokenizer).parse({"messages": messages})[1]
    return choose_template(options, tokenizer, lambda: False).prompt(conversation)


def trained_texts(sample, tokenizer):
    """The text of each run of labels."""
    runs = groupby(zip(sample.ids.tolist(), sample.trained, strict=True), lambda pair: pair[1])
    return [text_of([id for id, _ in run], tokenizer) for trained, run in runs if trained]


def label_ids(samples):
    return [id for sample in samples for id in sample.ids[sample.trained].tolist()]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts, system=None):
    """Messages in which the user and the assistant take turns."""
    opening = [says("system", system)] if system else []
    return opening + [says(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]


WEATHER = {
    "name": "weather",
    "description": "Today's weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]


def tool_chat(arguments=None, **more):
    function = {"name": "weather", "arguments": arguments or {"city": "北京"}}
    return [
        says("system", "Be brief."),
        says("user", "Is it hot?"),
        says("assistant", None, tool_calls=[{"type": "function", "function": function}], **more),
        says("tool", '{"degrees": 31}'),
        says("assistant", "It is."),
    ]
