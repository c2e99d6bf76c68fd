"""Checks of data directories, on real captures."""

import functools

import pytest

from csi2q_jax.datasets import check_report
from csi2q_jax.datasets.scanning import scan_directory
from experiments.data_checks import count_errors


@pytest.mark.parametrize("task", ["home", "drones", "mesh", "lab30", "moved", "campus"])
def test_the_tasks_have_no_label_problems(shared_data, monkeypatch, task):
    # Each split is checked alone and with the other, but read only once.
    scan_once = functools.cache(lambda root: scan_directory(root, {}, keep_samples=False))
    monkeypatch.setattr(check_report, "scan_directory", lambda root, *_, **__: scan_once(root))
    for split in "", "train", "test":
        problems = check_report.check_directory(shared_data / task / split).problems
        codes = {problem.code for problem in problems if problem.severity == "error"}
        assert codes == set()
        assert "mislabeled-capture" not in {problem.code for problem in problems}


@pytest.mark.parametrize(("task", "min_unknown_count"), [("home", 7), ("drones", 9), ("moved", 10)])
def test_planted_captures_are_detected_with_few_false_errors(shared_data, task, min_unknown_count):
    records = scan_directory(shared_data / task / "train", {}).records
    assert count_errors(records, "Capture of another device", 10) == 10
    assert count_errors(records, "Capture of an unknown device", 10) >= min_unknown_count
    assert count_errors(records, "Correct subset, one device randomizes its MAC", 10) <= 1
    assert count_errors(records, "Correct subset", 10) == 0
