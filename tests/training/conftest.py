from types import SimpleNamespace

import pytest

from pulse_train import TrainConfig, train
from tests.data.helpers import chat, says
from tests.support.dialogues import write_jsonl
from tests.support.models import make_model


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A model that knows one answer and one use of a tool by heart, in the pulse template."""
    folder = tmp_path_factory.mktemp("taught")
    question, answer, tools = "how hot", "很热 ☀️ é", [{"name": "f"}]
    call = says("assistant", None, tool_calls=[{"name": "f", "arguments": {}}], reasoning="so")
    calling = [says("user", "when"), call, says("tool", "one"), says("assistant", "at one")]
    records = [{"messages": chat(question, answer)}, {"messages": calling, "tools": tools}]
    settings = {"data_path": [write_jsonl(folder / "data.jsonl", records)], "seq_length": 200}
    config = TrainConfig(
        **settings, model=make_model(folder / "in"), save=folder / "run", lr=1e-2, train_iters=80
    )
    model = train(config).model
    return SimpleNamespace(
        model=model, settings=settings, question=question, answer=answer, tools=tools
    )
