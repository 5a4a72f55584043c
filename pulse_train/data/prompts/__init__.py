"""From records to the prompts that a model continues, and from its tokens back to records.

- `reading` makes a `prompt.Prompt` of each record, and cuts its gold reply off.
- `reply` decodes sampled tokens. It finds their reasoning, and `tool_calls` their calls.
- `messages` writes turns as OpenAI's messages, which rewards take and `train` reads.
- `training_records` writes chosen replies as supervised or preference records.
"""
