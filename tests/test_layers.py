"""Imports point backwards along the way of the data."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import pulse_train
from pulse_train.optim.adamw import STATE_NAMES

ORDER = [
    "config",
    "interop",
    "launch",
    "data",
    "rl",
    "distributed",
    "kernels",
    "model",
    "peft",
    "weights",
    "generation",
    "losses",
    "optim",
    "engine",
    "checkpoint",
    "run",
    "planning",
    "reporting",
    "trainer",
    "evaluation",
    "training",
    "commands",
]
ROOT = Path(pulse_train.__file__).parent
SOURCES = sorted([*ROOT.rglob("*.py"), *(ROOT.parent / "megatron_patches").rglob("*.py")])


def imports_of(file):
    """The dotted name of all that `file` imports, also in functions and for type checkers only."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_package_imports_a_later_one():
    assert {folder.parent.name for folder in ROOT.glob("*/__init__.py")} == set(ORDER)
    faults = []
    for number, package in enumerate(ORDER):
        later = ("megatron_patches.", *(f"pulse_train.{name}." for name in ORDER[number + 1 :]))
        for file in (ROOT / package).rglob("*.py"):
            names = [name for name in imports_of(file) if f"{name}.".startswith(later)]
            faults += [f"{file.relative_to(ROOT)} imports {name}" for name in names]
    assert faults == []


def import_cycle(files, top):
    """Return some modules that import each other, directly or through others, or else None."""
    modules = {
        ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): file
        for file in files
    }
    graph = {}
    for module, file in modules.items():
        # `from a import b` names either the module `a.b`, or something in the module `a`.
        named = {name if name in modules else name.rpartition(".")[0] for name in imports_of(file)}
        graph[module] = (named & modules.keys()) - {module}
    # The package's public names are imported on first use, so its own imports close no cycle.
    graph.pop("pulse_train", None)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_two_source_files_import_each_other():
    assert import_cycle(SOURCES, ROOT.parent) is None


@pytest.mark.parametrize(
    "way_back",
    ["import a", "def late():\n    from a import f", "if TYPE_CHECKING:\n    from a import f"],
)
def test_a_hidden_import_cycle_is_found(tmp_path, way_back):
    (tmp_path / "a.py").write_text("from b import g")
    (tmp_path / "b.py").write_text("import c")
    (tmp_path / "c.py").write_text(way_back)
    assert set(import_cycle(tmp_path.iterdir(), tmp_path)) == {"a", "b", "c"}


def reads_a_raw_manifest(line):
    """Whether a line of code opens `checkpoint.json`, or treats a manifest as a dict."""
    names_the_file = re.search(r'checkpoint\.json"|\bMANIFEST\b', line)
    only_looks_for_it = re.search(r"\.exists\(\)|\.glob\(|^from ", line)
    as_dict = re.search(r"\.manifest(\[|\.get\()|\bas_stored\b|\bupgrade\(", line)
    return bool(as_dict or (names_the_file and not only_looks_for_it))


def test_only_the_checkpoint_package_reads_a_raw_manifest():
    faults = [
        f"{file.name}: {line.strip()}"
        for file in SOURCES
        if not file.is_relative_to(ROOT / "checkpoint")
        for line in file.read_text().splitlines()
        if reads_a_raw_manifest(line)
    ]
    assert faults == []


@pytest.mark.parametrize(
    "line",
    [
        'step = checkpoint.manifest["progress"]["iteration"]',
        'source = checkpoint.manifest.get("source", {})',
        'stored = json.loads((folder / "checkpoint.json").read_text())',
        "stored = load_json(folder / MANIFEST)",
        "stored = checkpoint.manifest.as_stored()",
    ],
)
def test_a_raw_read_of_a_manifest_is_found(line):
    assert reads_a_raw_manifest(line)


def test_deepspeed_is_imported_in_one_place():
    files = [f for f in ROOT.rglob("*.py") if any(n.startswith("deepspeed") for n in imports_of(f))]
    assert files == [ROOT / "engine" / "internals.py"]


def names_a_moment(source):
    """Whether `source` has the name of one of Adam's moments, as a string or an identifier.

    `exp_avgs` and the like are no such names: they are arguments of torch's functional AdamW.
    """
    return any(re.search(rf"\b{name}\b", source) for name in STATE_NAMES)


def test_only_the_optim_package_knows_adams_moments_by_name():
    knowing = [file for file in SOURCES if names_a_moment(file.read_text())]
    assert knowing == [ROOT / "optim" / "adamw.py"]
