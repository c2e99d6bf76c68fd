import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import csi2q_jax
from csi2q_jax import Fingerprinter, InputError
from csi2q_jax.cli import main
from csi2q_jax.inference import serialization
from tests.simulated_site import get_mac


@pytest.fixture
def model_copy(site, tmp_path):
    return Path(shutil.copytree(site.model_path, tmp_path / "copy"))


def edit_header(directory, change):
    header = json.loads((directory / "model.json").read_text())
    change(header)
    (directory / "model.json").write_text(json.dumps(header))


def find_largest_file(directory):
    return max((directory / "weights").rglob("*"), key=lambda f: f.is_file() and f.stat().st_size)


def test_archives_give_identical_predictions(site, model_copy, tmp_path):
    site.model.save(tmp_path / "saved.zip")
    (model_copy / "weights/.DS_Store").write_bytes(b"junk")
    archived = shutil.make_archive(tmp_path / "archived", "zip", tmp_path, "copy")
    expected = site.model.identify(site.get_csi(0)).probabilities
    for path in (tmp_path / "saved.zip", archived):
        model = Fingerprinter.load(path)
        assert model.card == site.model.card
        np.testing.assert_array_equal(model.identify(site.get_csi(0)).probabilities, expected)


def test_model_is_portable_across_device_counts(site, tmp_path):
    code = (
        "import sys, jax, csi2q_jax; assert jax.device_count() == 4\n"
        "csi2q_jax.Fingerprinter.load(sys.argv[1]).save('four.zip')"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", code, site.model_path], env=environment, cwd=tmp_path, check=True
    )
    np.testing.assert_array_equal(
        Fingerprinter.load(tmp_path / "four.zip").identify(site.get_csi(0)).probabilities,
        site.model.identify(site.get_csi(0)).probabilities,
    )


def test_model_contains_no_paths_frames_or_pickles(site):
    for file in filter(Path.is_file, site.model_path.rglob("*")):
        content = file.read_bytes()
        assert site.directory.name.encode() not in content and b".pcap" not in content
        assert not content.startswith(b"\x80")
    arrays = jax.tree.leaves(serialization.read_model(site.model_path)[1])
    assert all(array.dtype.kind in "fic" for array in arrays)
    assert not [array for array in arrays if array.dtype.kind == "c" and array.shape[:1] > (52,)]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda directory: find_largest_file(directory).unlink(), "is missing"),
        (lambda directory: os.truncate(find_largest_file(directory), 100), "is changed"),
        (lambda directory: shutil.rmtree(directory / "weights"), "is missing"),
        (lambda directory: (directory / "model.json").unlink(), "has no model.json"),
        (lambda directory: os.truncate(directory / "model.json", 100), "cannot be read"),
        (lambda directory: (directory / "model.json").write_text("[" * 10**5), "cannot be read"),
        (lambda directory: edit_header(directory, lambda h: h["devices"].reverse()), "is changed"),
        (lambda directory: edit_header(directory, lambda h: h["checksums"].clear()), "no weights"),
        (lambda directory: edit_header(directory, lambda h: h.update(format_version=3)), "Upgrade"),
    ],
)
def test_corrupt_partial_and_newer_models_raise_input_errors(model_copy, corrupt, cause, capsys):
    corrupt(model_copy)
    with pytest.raises(InputError, match=cause) as error:
        Fingerprinter.load(model_copy)
    assert str(model_copy) in str(error.value)
    assert main(["inspect", str(model_copy)]) == 2 and cause in capsys.readouterr().err


def test_corrupt_archive_loads_correctly_or_is_rejected(site, tmp_path):
    site.model.save(tmp_path / "intact.zip")
    intact, rng = (tmp_path / "intact.zip").read_bytes(), np.random.default_rng(0)
    rejected_count = 0
    for offset in [*rng.integers(len(intact), size=10), *-rng.integers(1, 900, size=30)]:
        for content in (
            intact[:offset],
            intact[:offset] + bytes([intact[offset] ^ 0xFF]) + intact[offset:][1:],
        ):
            (tmp_path / "bad.zip").write_bytes(content)
            try:
                assert Fingerprinter.load(tmp_path / "bad.zip").card == site.model.card
            except InputError:
                rejected_count += 1
    assert rejected_count > 40


def test_archive_extraction_is_bounded_in_size_and_location(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "odd.zip", "w") as archive:
        archive.writestr(str(tmp_path / "escaped"), "x" * 100)
    with pytest.raises(InputError, match="not a model"):
        Fingerprinter.load(tmp_path / "odd.zip")
    assert not (tmp_path / "escaped").exists()
    monkeypatch.setattr(serialization, "MAX_ARCHIVE_BYTES", 99)
    with pytest.raises(InputError, match="unpacks to over"):
        Fingerprinter.load(tmp_path / "odd.zip")


def test_inspect_describes_a_model_and_a_capture(site, capsys):
    assert main(["inspect", str(site.model_path), str(site.directory / "train/radio0/0.pcap")]) == 0
    model, capture = capsys.readouterr().out.strip().split("\n\n")
    for expected in (
        f"radio2  {get_mac(2)}",
        "43455c0",
        "720 frames",
        "Closed-set accuracy",
        "flax",
        "version 2",
    ):
        assert expected in model
    assert "Nexmon" in capture
    assert main(["inspect", str(site.directory / "run")]) == 2
    assert f"Did you mean {site.model_path}?" in capsys.readouterr().err


def test_pretrained_source_extractor_skips_the_source_phase(
    tiny_run, tiny_settings, tmp_path, capsys
):
    source = shutil.make_archive(tmp_path / "source", "zip", tiny_run.workdir / "source")
    assert main(["inspect", source]) == 0 and "4 transmitters" in capsys.readouterr().out
    with pytest.raises(InputError, match="is a source extractor"):
        Fingerprinter.load(source)

    phases = set()
    config = csi2q_jax.load_config(
        "default", {"auxiliary.pretrained": source}, optional=tiny_settings
    )
    run = csi2q_jax.train_and_evaluate(
        config, tmp_path / "run", progress=lambda phase, *_: phases.add(phase)
    )
    assert "target" in phases and "source" not in phases
    np.testing.assert_allclose(
        run.model.open_set.scorer["prototypes"],
        tiny_run.model.open_set.scorer["prototypes"],
        atol=1e-5,
    )
    assert "source.zip" not in (tmp_path / "run/model/model.json").read_text()
    config.model.channels += 1
    with pytest.raises(InputError, match=r"model\.channels"):
        csi2q_jax.train_and_evaluate(config, tmp_path / "wider")
