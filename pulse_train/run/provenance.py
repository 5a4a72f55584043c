"""The software that a run started with: package versions, and the commit of pulse-train."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pulse_train

_PACKAGES = (
    "torch",
    "deepspeed",
    "megatron-core",
    "transformers",
    "tokenizers",
    "safetensors",
    "numpy",
)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"pulse-train": pulse_train.__version__}
    for name in _PACKAGES:
        found[name] = next((d.version for d in metadata.distributions(name=name)), None)
    return {"python": platform.python_version(), **found}


def provenance() -> dict[str, Any]:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {"time": now, "versions": versions(), "git_commit": git_commit()}


def git_commit() -> str | None:
    """The commit of the checkout (with `-dirty` if it has changes), or of pip's git install."""
    root = Path(pulse_train.__file__).parents[1]
    if (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            return subprocess.check_output(
                command, cwd=root, text=True, stderr=subprocess.PIPE
            ).strip()
        except (OSError, subprocess.CalledProcessError):
            return None
    for distribution in metadata.distributions(name="pulse-train"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
