"""Running `pulse-train plan` on a config."""

import json

import pytest

from pulse_train.cli import dispatch

LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}


@pytest.fixture
def printed(tmp_path, capsys):
    """The output for a folder that holds a config and nothing else."""

    def printed(words, config=LLAMA_2_7B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        dispatch(["plan", "--model", str(tmp_path), *words.split()])
        return capsys.readouterr().out

    return printed


@pytest.fixture
def plan(printed):
    return lambda words, *config: list(
        map(json.loads, printed(f"{words} --json", *config).splitlines())
    )
