"""The GPU benchmark's report, in Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_cases import LORA_TARGET, MFU_TARGET, PEER_TARGETS, SAMPLING_TARGET, Case

_VERSIONS = ("Python", "torch", "triton", "transformers", "deepspeed", "trl", "liger-kernel")
_TOP_KERNELS = 15


@dataclass
class Outcome:
    """How a part ended, and what it had measured by then."""

    name: str
    seconds: float
    failure: str | None
    log: str
    result: dict[str, Any] = field(default_factory=dict)


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(heading)
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def shown(value: float | None, form: str, unit: float = 1) -> str:
    return "not measured" if value is None else format(value / unit, form)


def excerpt(text: str, lines: int) -> str:
    return "````\n" + "\n".join(line[:200] for line in text.splitlines()[-lines:]) + "\n````"


class Report:
    """Written again after each part, so that a run that is stopped leaves what it has."""

    def __init__(self, folder: Path, dry_run: bool) -> None:
        self._folder, self._dry_run = folder, dry_run
        self._outcomes: dict[str, Outcome] = {}
        self.cases: list[Case] = []

    def add(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        if outcome.name == "tests" and not self._test_counts()["passed"]:
            outcome.failure = outcome.failure or "no test passed"
        if replaced := outcome.result.get("replaced"):
            outcome.failure = outcome.failure or f"a kernel was replaced: {' '.join(replaced)}"
        if "error" in outcome.result:
            outcome.failure = outcome.failure or "`plan` failed"
            outcome.log += outcome.result["error"]
        if outcome.name.endswith("-TRL") and self._best_peer(outcome.name[:-4]) is None:
            outcome.failure = outcome.failure or "no setting ran and gave pulse-train's loss"
        print(f"{outcome.name}: {outcome.failure or 'done'}, {outcome.seconds:.0f} s", flush=True)
        sections = [self.summary(), *self._details()]
        (self._folder / "report.md").write_text("\n\n".join(sections) + "\n")
        logs = [f"===== {name} =====\n{each.log}" for name, each in self._outcomes.items()]
        (self._folder / "log.txt").write_text("\n".join(logs))

    @property
    def passed(self) -> bool:
        met = all(value is not None and value >= goal for _, value, goal, _ in self._targets())
        return (met or self._dry_run) and not any(o.failure for o in self._outcomes.values())

    def summary(self) -> str:
        machine = self._result("machine")
        versions = ", ".join(f"{name} {machine.get(name, 'absent')}" for name in _VERSIONS)
        where = f"{machine.get('gpu') or 'No GPU'}, {shown(machine.get('bytes'), '.0f', 2**30)} GiB"
        if self._dry_run:
            where = "**A dry run on a CPU with tiny shapes: its figures say nothing about a GPU**"
        targets = [
            (title, shown(value, form), format(goal, form), self._verdict(value, goal))
            for title, value, goal, form in self._targets()
        ]
        parts = [
            (name, f"{each.seconds:.0f}", f"FAILED: {each.failure}" if each.failure else "done")
            for name, each in self._outcomes.items()
        ]
        tests = ", ".join(f"{count} {kind}" for kind, count in self._test_counts().items())
        return "\n\n".join(
            [
                f"# pulse-train on one GPU\n\n{where}. {versions}.",
                table(("case", "measured", "target", "verdict"), targets),
                f"GPU tests: {tests or 'none has run'}.",
                table(("part", "seconds", "outcome"), parts),
            ]
        )

    def _result(self, name: str) -> dict[str, Any]:
        return self._outcomes[name].result if name in self._outcomes else {}

    def _verdict(self, value: float | None, goal: float) -> str:
        if self._dry_run or value is None:
            return "not judged"
        return "met" if value >= goal else "MISSED"

    def _targets(self) -> Iterator[tuple[str, float | None, float, str]]:
        """The title, the value, the target and the format of each case's figure."""
        for case in self.cases:
            ours, peer = self._result(case.name), self._best_peer(case.name)
            if case.name == "full":
                yield f"full tuning of {case.shape}, MFU", ours.get("mfu"), MFU_TARGET, ".1%"
            elif case.name == "lora":
                rate = case.tokens / ours["seconds"] if "seconds" in ours else None
                yield f"LoRA on {case.shape}, tokens/s", rate, LORA_TARGET, ",.0f"
            else:
                title = f"`{case.name}` ({case.origin}), times TRL with Liger"
                ratio = peer / ours["seconds"] if peer and "seconds" in ours else None
                yield title, ratio, PEER_TARGETS[case.name], ".2f"
        if self.cases:
            title = "sampling 64 replies at once, share of the bandwidth's limit"
            yield title, self._result("sample").get("share_of_limit"), SAMPLING_TARGET, ".1%"

    def _agrees(self, name: str, run: dict[str, Any]) -> bool:
        """Whether a run of the peer has our first loss, if we have one."""
        tolerance = 1e-5 if self._dry_run else 2e-2
        return abs(run["loss"] - self._result(name).get("loss", run["loss"])) <= tolerance

    def _best_peer(self, name: str) -> float | None:
        runs = self._result(f"{name}-TRL").get("runs", {}).values()
        good = [run["seconds"] for run in runs if "loss" in run and self._agrees(name, run)]
        return min(good, default=None)

    def _test_counts(self) -> Counter[str]:
        """From pytest's line for each test, which a run that is cut short has too."""
        log = self._outcomes["tests"].log if "tests" in self._outcomes else ""
        lines = log.partition("\n=")[0] if log.startswith("=") else log
        found = re.findall(r"[ \]](PASSED|FAILED|ERROR|SKIPPED)\b", lines)
        return Counter(kind.lower() for kind in found)

    def _details(self) -> Iterator[str]:
        for case in self.cases:
            if case.name in self._outcomes:
                yield f"## {case.name}: {case.shape}"
                yield f"A step: {len(case.records)} samples, {case.tokens:,} tokens; {case.origin}."
                yield from self._speed(case)
                yield from self._profile(self._result(case.name))
        yield from self._sampling(self._result("sample"))
        for name, each in self._outcomes.items():
            if each.failure:
                yield f"## Failed: {name}\n\n{each.failure}. Its output ends:"
                yield excerpt(each.log, 150 if name == "tests" else 30)

    def _speed(self, case: Case) -> Iterator[str]:
        ours, peers = self._result(case.name), self._result(f"{case.name}-TRL").get("runs", {})
        if "layout" in ours:
            yield f"The run took: {', '.join(f'{k} {v}' for k, v in ours['layout'].items())}."
        if "kernels_in_use" in ours:
            yield f"Its kernels: {ours['kernels_in_use']}."
        runs = {"pulse-train": ours} | {f"TRL, {title}": run for title, run in peers.items()}
        rows = [
            (
                title,
                f"{case.tokens / run['seconds']:,.0f}",
                f"{run['seconds']:.3f}",
                f"{run['memory'] / 2**30:.2f}",
                f"{run['loss']:.5f}" + ("" if self._agrees(case.name, run) else " DIFFERS"),
            )
            for title, run in runs.items()
            if "seconds" in run
        ]
        yield table(("side", "tokens/s", "seconds a step", "peak GiB", "first loss"), rows)
        for title, run in peers.items():
            if "error" in run:
                yield f"TRL, {title}, failed:\n\n{excerpt(run['error'], 6)}"
        if "seconds" in ours:
            planned = ours.get("planned_memory")
            yield (
                f"pulse-train: {ours['tflops']:.3g} TFLOP/s; MFU {shown(ours.get('mfu'), '.1%')}. "
                f"`plan` gives {shown(planned, '.2f', 2**30)} GiB, which is "
                f"{shown(planned, '.0%', ours['memory'])} of the peak."
            )

    def _sampling(self, ours: dict[str, Any]) -> Iterator[str]:
        if "seconds" not in ours:
            return
        yield f"## sample: {ours['shape']}"
        yield (
            f"{ours['workload']}: {ours['seconds']:.2f} s with the prompts and the graph's "
            f"capture, or {ours['tokens'] / ours['seconds']:,.0f} new tokens/s. The steps must "
            f"read {ours['bytes'] / 1e9:,.1f} GB, and the memory's bandwidth is "
            f"{shown(ours.get('bandwidth'), ',.0f', 1e9)} GB/s."
        )
        yield from self._profile(ours)

    def _profile(self, ours: dict[str, Any]) -> Iterator[str]:
        if (waits := ours.get("synchronisations")) is not None:
            places = "".join(f"\n- {count} at `{place}`" for place, count in waits.items())
            total = sum(waits.values())
            yield f"Host synchronisations in a step, with that for its loss: {total}{places}"
        if kernels := ours.get("kernels"):
            busy, launches = sum(k[2] for k in kernels), sum(k[1] for k in kernels)
            yield f"One profiled step has {launches:,.0f} launches, taking {busy / 1e3:,.1f} ms."
            rows = [
                (f"`{name[:90]}`", round(calls), f"{spent / 1e3:.2f}", f"{spent / (busy or 1):.1%}")
                for name, calls, spent in kernels[:_TOP_KERNELS]
            ]
            yield table(("kernel", "calls", "ms", "share"), rows)
