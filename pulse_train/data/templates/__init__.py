"""Templates turn conversations and documents into token ids with labels.

`choice` picks one of two: `pulse`, our own fixed format, or `chat`, which runs the model's Jinja
template unmodified. A Jinja template does not say which tokens are the reply, so `chat` has these
stages:

- `probing` renders small conversations once, to learn what the template can write.
- `chat_messages` and `native_fields` convert a conversation to the messages that it takes.
- `adaptations` moves whatever it has no place for, such as tools, to a place that it has.
- `rendering` runs it, so that only the template can write special tokens.
- `reply_finder` locates each reply in the text, and `completeness` checks that nothing is lost.
- `sample_text` converts those character positions to token positions.
"""
