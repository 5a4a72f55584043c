import pytest

from pulse_train import TrainConfig, UserError
from pulse_train.config.megatron import idle_flags
from pulse_train.interop.parsing import parse


def parsed(tmp_path, text, *words):
    (tmp_path / "run.yaml").write_text(f"model: m\n{text}")
    return parse(TrainConfig, ["--config", str(tmp_path / "run.yaml"), *words], "train")


def test_flags_win_and_dashes_equal_underscores(tmp_path):
    text = (
        "lr: 1e-4\nseq-length: 64\nepochs: 2\ndata_path: a_b\nno_share_prefixes: true\nbf16: true"
    )
    config = parsed(tmp_path, text, "--seq_length=32", "--train-iters", "5", "--no_bf16")
    assert (config.lr, config.seq_length, config.epochs, config.train_iters) == (1e-4, 32, None, 5)
    assert (config.data_path, config.share_prefixes, config.bf16) == (["a_b"], False, False)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("", ["--seq-lenght", "4"], r"Unknown flag --seq-lenght\. Did you mean --seq-length\?"),
        ("", ["--seq", "4"], "Unknown flag --seq"),
        ("lr: 1\nepoch: 2", [], r"run.yaml:3: unknown key epoch\. Did you mean epochs\?"),
        ("lr: fast", [], "run.yaml:2: --lr takes a number"),
        ("lr: 1\nlr: 2", [], "run.yaml:3: lr is set twice"),
        ("lr: [1", [], "run.yaml:2: not valid YAML"),
        ("bf16: 1", [], "--bf16 takes true or false"),
        ("", ["--lr", "nan"], "--lr takes a number"),
        ("", ["--train-iters", "1.5"], "--train-iters takes a whole number"),
        ("", ["--global-batch-size", "0"], "--global-batch-size must be at least 1"),
        ("", ["--zero-stage", "4"], "--zero-stage takes one of 0, 1, 2, 3"),
        ("", ["--bf16", "--fp16"], "either --bf16 or --fp16"),
        ("", ["--epochs", "1", "--train-iters", "1"], "either --train-iters or --epochs"),
        ("", ["--lr", "0.1", "--min-lr", "1"], "--min-lr 1.0 is above --lr"),
        ("", ["--lr"], "--lr: expected one argument"),
        ("", ["--normalization", "layernorm"], "use rmsnorm"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words, message):
    with pytest.raises(UserError, match=message):
        parsed(tmp_path, text, *words)


def test_the_python_api_checks_values_alike():
    with pytest.raises(UserError, match="--lr must be at least 0"):
        TrainConfig(model="m", lr=-1)


def test_megatrons_idle_flags_are_accepted_and_listed(tmp_path):
    words = ["--data-impl", "mmap", "--use-flash-attn-v2", "--no-bias-gelu-fusion"]
    assert idle_flags(parsed(tmp_path, "", *words)) == [words[0], *words[2:]]


def test_a_stored_config_is_read_without_its_retired_key(tmp_path):
    (tmp_path / "config.yaml").write_text("model: m\ncompatible_with: 0.1.0\nlr: 0.5\n")
    config = parse(TrainConfig, ["--config", str(tmp_path / "config.yaml")], "train")
    assert config == TrainConfig(model="m", lr=0.5)
