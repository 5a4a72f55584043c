"""The typed manifest reads what each release stored, and stores what they can read."""

import json
import zlib
from dataclasses import replace
from datetime import date

import pytest

from pulse_train.checkpoint.format import Checkpoint, DamagedCheckpoint
from pulse_train.checkpoint.manifest import AdapterIdentity, upgrade
from tests.compatibility.releases import RECORDED, assert_keeps, read_json

STORED = sorted(RECORDED.glob("*/stored/*/checkpoints/*/checkpoint.json"))
FIRST = RECORDED / "ca6de1f/stored/lora/checkpoints/iter_0000003"
SECOND = RECORDED / "fb6e10b/stored/dpo/checkpoints/iter_0000003"


def stored_again(manifest):
    return json.loads(json.dumps(manifest.as_stored()))


def test_an_upgrade_loses_nothing_but_the_retired_flag():
    assert len(STORED) > 10
    for file in STORED:
        old, new = read_json(file), stored_again(Checkpoint(file.parent).manifest)
        del old["crc32"]
        old["config"].pop("compatible_with", None)
        assert_keeps(old, new)
        # Both releases fail on a key in `progress` that they do not know.
        assert new["progress"].keys() == old["progress"].keys()


def test_the_first_releases_manifest_gets_what_that_release_did():
    manifest = Checkpoint(FIRST).manifest
    assert (manifest.earlier_release, manifest.had_first_release_rules) == ("0.1.0", True)
    assert (manifest.identity.objective, manifest.identity.custom_loss) == ("sft", False)
    assert manifest.identity.adapter == AdapterIdentity(4, "none", True)
    assert (manifest.ranks, manifest.progress.validations_since_best) == (2, 0)
    assert not manifest.origin.reads_adapter_beside_model


def test_the_second_releases_manifest_names_its_rules_and_its_references_precision():
    manifest = Checkpoint(SECOND).manifest
    assert (manifest.earlier_release, manifest.had_first_release_rules) == ("0.2.0", False)
    assert manifest.identity.reference.unnamed_precision == "fp32"

    stored = read_json(SECOND / "checkpoint.json")
    stored["config"] |= {"compatible_with": "0.1.0", "fp32": False, "bf16": True}
    stored["identity"]["objective"] = "dpo with a loss function"
    manifest = upgrade(stored)
    assert manifest.had_first_release_rules and "compatible_with" not in manifest.config
    assert manifest.identity.reference.unnamed_precision == "bf16"
    assert (manifest.identity.objective, manifest.identity.custom_loss) == ("dpo", True)


def test_todays_manifest_is_read_as_it_was_written():
    old = Checkpoint(SECOND).manifest
    identity = replace(old.identity, custom_loss=True, template_date=date(2001, 2, 3))
    manifest = replace(old, identity=identity, earlier_release=None)
    assert upgrade(stored_again(manifest)) == manifest


@pytest.mark.parametrize("change", [{"identity": {}}, {"progress": {"step": 1}}, {"shapes": 3}])
def test_a_manifest_of_another_form_is_damaged_whatever_its_checksum(tmp_path, change):
    stored = read_json(SECOND / "checkpoint.json") | change
    del stored["crc32"]
    stored["crc32"] = zlib.crc32(json.dumps(stored, sort_keys=True).encode())
    (tmp_path / "checkpoint.json").write_text(json.dumps(stored))
    with pytest.raises(DamagedCheckpoint, match="unreadable"):
        Checkpoint(tmp_path)
