"""Record what a release stores, computes and offers, for later releases to be tested against.

Copy `tests/compatibility` into a clean checkout of the release, run this in its root, and copy the
new folder in `tests/compatibility/recorded` back:

    CUDA_VISIBLE_DEVICES= python -m tests.compatibility.record NAME

The models have random weights. The dialogues and pairs are model-written: seeded draws from a
word list. Release 0.1.0 had no RoPE flags, preference objectives or experts, and lacks those cases.
"""

import json
import re
import shutil
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_train import __version__
from tests.compatibility.releases import (
    RECORDED,
    contents,
    json_lines,
    logs,
    pulse_train,
    read_json,
)
from tests.compatibility.surface import packed, surface
from tests.support.dialogues import random_dialogues, write_jsonl
from tests.support.models import make_model
from tests.support.preferences import random_pairs

STEPS = "--seq-length 64 --global-batch-size 3"
# At the default of --adam-eps, Adam magnifies the rounding in gradients that are nearly zero.
OPTIMIZER = "--lr 1e-2 --lr-warmup-iters 2 --adam-eps 1e-3 --clip-grad 0.5 --weight-decay 0.1"
DATA = "--data-path data/a.jsonl --valid-data-path data/valid.jsonl"
MIXTURE = "--data-path 3 data/a.jsonl 1 data/b.jsonl --skip-bad-records"
RUN = f"{DATA} {STEPS} {OPTIMIZER} --train-iters 6 --eval-interval 2"
# An adapter keeps its base's absolute path, under the checkpoint's checksums. This one names
# no machine's folder, and leads to the base in whichever copy a command runs.
LORA = "--model /proc/self/cwd/base --lora-rank 2"
# With weights that stand still, a step's counts and loss tell which samples it had.
ORDER = f"train --model base --save out {STEPS} --lr 0"
TP2 = "--tensor-model-parallel-size 2"
EXPERTS = "--model /proc/self/cwd/experts-base --router-aux-loss-coef 0.1"
ROPE = f"{LORA} --rotary-base 300 {RUN}"
DPO = (
    f"{LORA} --objective dpo --data-path data/pairs.jsonl --valid-data-path data/pairs.jsonl "
    f"{STEPS} {OPTIMIZER} --train-iters 6 --eval-interval 1 --load-best-model-at-end"
)
ONE_CHECKPOINT = "--save-total-limit 1"

STOPPED = {
    "full": (4, f"train --model base --save full {RUN} --exit-interval 3 {TP2} --zero-stage 2"),
    "lora": (2, f"train {LORA} --save lora {RUN} --exit-interval 3 --zero-stage 2"),
    "rope": (1, f"train {ROPE} --save rope --exit-interval 3"),
    "dpo": (1, f"train {DPO} --save dpo --exit-interval 3 {ONE_CHECKPOINT}"),
    "experts": (
        2,
        f"train {EXPERTS} --save experts {RUN} --exit-interval 3 --expert-model-parallel-size 2",
    ),
}
FINISHED = {
    "full-finished": f"train --model base --save full-finished {RUN}",
    "rope-finished": f"train {ROPE} --save rope-finished",
    "dpo-finished": f"train {DPO} --save dpo-finished {ONE_CHECKPOINT}",
    "experts-finished": f"train {EXPERTS} --lora-rank 2 --save experts-finished {RUN}",
}
#: With this, a finished run takes two more steps.
LONGER = "--train-iters 8"
PREPARE = {
    "prepared": [
        f"data prepare --model base {MIXTURE} --output prepared --shard {n}/2" for n in (0, 1)
    ],
    "prepared-chat": [
        "data prepare --model base --data-path data/chat.jsonl --template data/chat.jinja "
        "--output prepared-chat"
    ],
}
INSPECT = (
    f"data inspect --model base {MIXTURE} --valid-data-path data/valid.jsonl {STEPS} "
    "--show 1 --json"
)
TRAINING = {
    "one source": (1, f"{ORDER} --data-path data/a.jsonl --epochs 2"),
    "another seed": (1, f"{ORDER} --data-path data/a.jsonl --epochs 1 --seed 7"),
    "mixture": (1, f"{ORDER} {MIXTURE} --epochs 2"),
    "split": (1, f"{ORDER} --data-path data/a.jsonl --split 60,20,20 --epochs 2"),
    "tp2 pp2": (4, f"train --model base --save out {RUN} {TP2} --pipeline-model-parallel-size 2"),
    "defaults": (1, f"train --model base --save out {DATA} --epochs 3"),
    "prepared": (1, f"{ORDER} --data-path prepared --epochs 1"),
    "prepared-chat": (1, f"{ORDER} --data-path prepared-chat --epochs 1"),
    "cache": (1, f"{ORDER} {DATA} --epochs 1 --data-cache-path cache/pulse-train"),
}
EXPORTS = ["full", "lora", "full/checkpoints/iter_0000003 --dtype bf16", "experts", "dpo"]
MERGES = {"merged-lora": "lora", "merged-qlora": "qlora"}
EVALUATE = "eval --model qlora --data-path data/valid.jsonl --seq-length 64 --json"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_inputs(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    make_model(folder / "base", num_attention_heads=4, num_key_value_heads=2, **sizes)
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 8}
    make_model(folder / "experts-base", "qwen3-moe", tie_word_embeddings=True, **sizes)
    data = folder / "data"
    data.mkdir()
    write_jsonl(data / "pairs.jsonl", random_pairs(6))
    write_jsonl(data / "a.jsonl", random_dialogues(24))
    write_jsonl(data / "valid.jsonl", random_dialogues(5, seed=1))
    others = random_dialogues(7, seed=2)
    write_jsonl(data / "b.jsonl", [*others, {"digs": "a faulty record"}, others[0]])
    roles = {"from user": "user", "to user": "assistant"}
    chats = [
        {"messages": [{"role": roles[t["speaker"]], "content": t["text"]} for t in record["digs"]]}
        for record in random_dialogues(8, seed=3)
    ]
    write_jsonl(data / "chat.jsonl", chats)
    (data / "chat.jinja").write_text(CHAT_TEMPLATE)


def write_stored(folder):
    write_inputs(folder)
    for ranks, command in STOPPED.values():
        pulse_train(folder, command, ranks)
    for command in FINISHED.values():
        pulse_train(folder, command)
    # Not the default of --double-quant, so that a reader who overlooks the note scores otherwise.
    pulse_train(folder, f"train {LORA} --save out {RUN} --quantize nf4 --no-double-quant")
    (folder / "out/model").rename(folder / "qlora")
    for commands in PREPARE.values():
        for command in commands:
            pulse_train(folder, command)
    pulse_train(folder, f"data inspect --model base {DATA} --data-cache-path cache/pulse-train")
    (folder / "inspect.json").write_text(pulse_train(folder, INSPECT))
    for name in ("out", "scratch-cache"):
        shutil.rmtree(folder / name)
    for unneeded in [*folder.rglob("*.lock"), *folder.glob("*/progress.svg")]:
        unneeded.unlink()
    for file in folder.glob("*/run.json"):
        # A record names its host. This edit is possible only while a record has no checksum.
        file.write_text(re.sub(r'"process": ".*?"', '"process": "host:1"', file.read_text()))


@contextmanager
def copy_of(stored):
    with TemporaryDirectory() as scratch:
        yield shutil.copytree(stored, Path(scratch, "stored"))


def record_cases(stored, weights):
    cases = {"version": __version__, "prepare": PREPARE, "inspect": INSPECT}
    cases |= {kind: {} for kind in ("resume", "train", "finished", "export", "merge")}
    for kind, runs in (("resume", STOPPED), ("train", TRAINING)):
        for name, (ranks, command) in runs.items():
            with copy_of(stored) as folder:
                pulse_train(folder, command, ranks)
                run = folder / (name if kind == "resume" else "out")
                cases[kind][name] = {"ranks": ranks, "command": command, "logs": logs(run)}
                if kind == "resume":
                    cases[kind][name]["data.json"] = read_json(run / "data.json")
                    shutil.copy(*run.glob("model/*.safetensors"), weights / f"{name}.safetensors")
    for name, command in FINISHED.items():
        with copy_of(stored) as folder:
            longer = f"{command} {LONGER}"
            pulse_train(folder, longer)
            case = {"command": command, "longer": longer, "logs": logs(folder / name)}
            cases["finished"][name] = case
    with copy_of(stored) as folder:
        for number, words in enumerate(EXPORTS):
            pulse_train(folder, command := f"export {words} --output out{number}")
            cases["export"][f"out{number}"] = {
                "command": command,
                "contents": contents(folder / f"out{number}"),
            }
        for name, adapter in MERGES.items():
            cases["merge"][name] = f"export {adapter} --merge --output {name}"
            pulse_train(folder, cases["merge"][name])
            shutil.copy(folder / name / "model.safetensors", weights / f"{name}.safetensors")
        cases["eval"] = {"command": EVALUATE, "scores": json_lines(pulse_train(folder, EVALUATE))}
        cases["packing_map"] = packed(folder)
    return cases


def write_json(path, content):
    """With each innermost list or object on one line."""
    text = json.dumps(content, indent=1)
    innermost = r"[\[{]\n(?:.*[^\[{\n]\n)+? *[\]}]"
    path.write_text(re.sub(innermost, lambda m: re.sub(r"\n *", " ", m[0]), text) + "\n")


def refuse_traces(folder, *paths):
    traces = [str(trace).encode() for trace in (*paths, Path.cwd(), sys.prefix, f"{Path.home()}/")]
    host = re.compile(rb"\b%s\b" % re.escape(socket.gethostname().encode()))
    for path in filter(Path.is_file, folder.rglob("*")):
        data = path.read_bytes()
        # A short host name turns up in the bytes of some tensor by chance.
        names_host = path.suffix not in (".safetensors", ".bin") and host.search(data)
        if names_host or any(trace in data for trace in traces):
            sys.exit(f"{path} names this machine or one of its folders.")


def main(name):
    release = RECORDED / name
    (release / "weights").mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        write_stored(folder := Path(scratch, "stored"))
        stored = shutil.copytree(folder, release / "stored")
    write_json(release / "cases.json", record_cases(stored, release / "weights"))
    with copy_of(stored) as folder:
        write_json(release / "surface.json", surface(folder))
    refuse_traces(release, f"{Path(scratch).parent}/")


if __name__ == "__main__":
    main(*sys.argv[1:])
