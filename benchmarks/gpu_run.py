"""Test and time pulse-train on one GPU, and write FOLDER/report.md. Start it through gpu.sh.

Exits with 1 if a part fails or runs out of time, if a slower kernel replaces a fast one, or if a
target is missed on a GPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_cases import OFFLINE, PEER_TARGETS, Case, cases
from gpu_report import Outcome, Report

ROOT = Path(__file__).resolve().parents[1]
#: The parts' shares of the time. What one leaves goes to those after it, most of all to the tests.
SHARES = {"install": 30, "machine": 30, "full": 75, "lora": 75, "sample": 50, "tests": 100}
SHARES |= {name + side: 45 for name in PEER_TARGETS for side in ("", "-TRL")}
DESCRIBE_MACHINE = """
import json, platform, torch
from importlib.metadata import distributions
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
versions = {each.name.replace("_", "-"): each.version for each in list(distributions())[::-1]}
versions |= {"Python": platform.python_version(), "torch": torch.__version__}
print(json.dumps({"gpu": gpu and gpu.name, "bytes": gpu and gpu.total_memory, **versions}))
"""


class Runner:
    """Runs each part in a process group of its own, within its share of the time that is left."""

    def __init__(self, seconds: float, environment: dict[str, str], scratch: Path) -> None:
        self._end, self._shares = time.monotonic() + seconds, dict(SHARES)
        self._environment, self._scratch = environment, scratch

    def run(self, name: str, *words: object, **variables: str) -> Outcome:
        started, rest = time.monotonic(), sum(self._shares.values())
        limit = max(self._end - started, 0) * self._shares.pop(name) / rest
        print(f"{name}: at most {limit:.0f} s", flush=True)
        with (log := self._scratch / f"{name}.log").open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=ROOT,
                env=self._environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            code = process.wait(limit)
            failure = f"exit status {code}" if code else None
        except subprocess.TimeoutExpired:
            failure = "out of time"
        finally:
            # Its ranks and workers too, or they would hold on to the GPU's memory.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        return Outcome(name, time.monotonic() - started, failure, log.read_text(errors="replace"))

    def measure(self, name: str, side: str, case: Case, **variables: str) -> Outcome:
        (folder := self._scratch / name).mkdir()
        (folder / "job.json").write_text(json.dumps({"side": side, "case": asdict(case)}))
        outcome = self.run(name, "benchmarks/gpu_sides.py", folder / "job.json", **variables)
        if (folder / "result.json").exists():
            outcome.result = json.loads((folder / "result.json").read_text())
        return outcome

    def measure_sampling(self) -> Outcome:
        file = self._scratch / "sample.json"
        outcome = self.run("sample", "benchmarks/gpu_sampling.py", file)
        if file.exists():
            outcome.result = json.loads(file.read_text())
        return outcome


def wheels_to_install() -> list[Path]:
    def canonical(name: str) -> str:
        return re.sub(r"[-_.]+", "_", name).lower()

    present = {canonical(each.name) for each in distributions()}
    spare = OFFLINE.glob("spare/*.whl")
    lacking = [wheel for wheel in spare if canonical(wheel.name.split("-")[0]) not in present]
    return [*OFFLINE.glob("pinned/*.whl"), *lacking]


def environment_for(site: Path, dry_run: bool) -> dict[str, str]:
    def before(variable: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return os.environ | {
        "PYTHONPATH": before("PYTHONPATH", ROOT, site),
        "PATH": before("PATH", site / "bin", Path(sys.executable).parent),
        "CUDA_VISIBLE_DEVICES": "" if dry_run else first_gpu,
        "PULSE_TRAIN_TEST_DEVICE": "cpu" if dry_run else "cuda",
        "HF_HUB_OFFLINE": "1",
        # With a kernel that fails its check, a case is still timed, and then counts as failed.
        "PULSE_TRAIN_KERNELS": "auto",
        "PYTHONUNBUFFERED": "1",
        # Every part imports the same packages, and should find their bytecode.
        "PYTHONDONTWRITEBYTECODE": "",
    }


def run_parts(runner: Runner, report: Report, site: Path, dry_run: bool) -> None:
    wheels = wheels_to_install()
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels]
    # Where nothing was gathered, the environment must have it all.
    report.add(runner.run("install", "-m", "pip", *(install if wheels else ["--version"])))
    machine = runner.run("machine", "-c", DESCRIBE_MACHINE)
    if described := re.search(r'^\{"gpu".*', machine.log, re.MULTILINE):
        machine.result = json.loads(described[0])
    if not (dry_run or machine.failure or machine.result["gpu"]):
        machine.failure = "torch sees no GPU; on a CPU, add --dry-run"
        return report.add(machine)
    report.add(machine)
    # If the GPU did not answer in time, it is taken for an H100.
    report.cases = cases(None if dry_run else machine.result.get("bytes", 80 << 30))
    # Liger's kernels run on a CPU only under Triton's interpreter.
    interpreter = {"TRITON_INTERPRET": "1"} if dry_run else {}
    for case in report.cases:
        report.add(runner.measure(case.name, "pulse-train", case))
        if case.name in PEER_TARGETS:
            report.add(runner.measure(f"{case.name}-TRL", "TRL", case, **interpreter))
    report.add(runner.measure_sampling())
    workers = ["-n", "0"] if dry_run else ["-n", "4", "--dist", "load"]
    report.add(
        runner.run("tests", "-m", "pytest", "-m", "gpu", "-v", "--tb=short", *workers, "tests/gpu")
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu.sh", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "runs" / "gpu-benchmark")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, with tiny shapes")
    parser.add_argument("--minutes", type=float, help="the limit (default: 8; 30 for a dry run)")
    options = parser.parse_args()
    # Less the time to start, to stop a part and to clean up.
    seconds = 60 * (options.minutes or (30 if options.dry_run else 8)) - 15
    options.folder.mkdir(parents=True, exist_ok=True)
    report = Report(options.folder, options.dry_run)
    # As an exception, so that the part that is running is ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="pulse-train-gpu-") as scratch:
        site = Path(scratch, "site")
        runner = Runner(seconds, environment_for(site, options.dry_run), Path(scratch))
        run_parts(runner, report, site, options.dry_run)
    print(f"{report.summary()}\n\nThe whole report is {options.folder / 'report.md'}")
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
