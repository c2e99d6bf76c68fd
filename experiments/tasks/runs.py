"""Training and scoring of methods on a task, with one score file per method and seed."""

import contextlib
import functools
import hashlib
import io
import json
import logging
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from immutabledict import immutabledict

from csi2q_jax import InputError
from csi2q_jax.datasets.scanning import iter_captures
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.utils.temporary import write_file
from experiments.framework.context import Context, RunSpec
from experiments.framework.scales import Overrides
from experiments.tasks.scoring import LabeledCapture, TaskScores, convert_to_capture, score_captures
from experiments.variants import select_preset_context

_log = logging.getLogger(__name__)


class Method(NamedTuple):
    """A row of a results table.

    Attributes:
        label: Its name in reports.
        preset: A preset's name, or the path of a config file.
        overrides: Settings by dotted name.
    """

    label: str
    preset: str = "default"
    overrides: Overrides = immutabledict()


def collect_scores(context: Context, methods: Mapping[str, Method]) -> dict[str, list[TaskScores]]:
    """Trains and scores the selected runs that have no current score file, and reads the files.

    Args:
        context: The task. With `Options.report_only`, no data is read and nothing is trained.
        methods: The methods, by the names that `--method` selects.

    Returns:
        One result per seed, by each method's label.

    Raises:
        InputError: A selected method does not exist, or a score file is missing or invalid.
        NotApplicableError: The task has no CSI, or too few devices.
    """
    options, results = context.options, {}
    if invalid := sorted(set(options.methods) - set(methods)):
        raise InputError(f"--method must be among {', '.join(methods)}, got {invalid[0]!r}.")
    context.protocol.require_input("raw CSI")
    for name, method in methods.items():
        if options.methods and name not in options.methods:
            continue
        method_context = select_preset_context(context, method.preset)
        directory = (
            options.workdir / "scores" / urllib.parse.quote(context.protocol.name, "") / name
        )
        paths = {
            index: directory / f"seed-{index}.npz"
            for index in range(method_context.options.seed_count)
            if options.seed_index in (None, index)
        }
        provenance = json.dumps(
            [options.scale.description, dict(options.overrides)], sort_keys=True
        )
        if paths and not options.report_only:
            _update_score_files(method_context, method, paths, provenance)
        if paths:
            results[method.label] = [_read_scores(path, provenance) for path in paths.values()]
    return results


def _update_score_files(
    context: Context, method: Method, paths: Mapping[int, Path], provenance: str
) -> None:
    all_specs = _create_run_specs(context, method)
    specs = {path: all_specs[index] for index, path in paths.items()}
    with contextlib.ExitStack() as stack:
        # Experiments share runs, so another process may be training the same one.
        for spec in specs.values():
            stack.enter_context(filelock.FileLock(spec.workdir.with_suffix(".lock")))
        captures = _load_test_captures(context)
        headers = {
            path: np.array([provenance, spec.workdir.name, _hash_captures(captures)])
            for path, spec in specs.items()
        }
        pending = {
            path: spec for path, spec in specs.items() if not _is_current(path, headers[path])
        }
        runs = context.train_specs(pending.values())
        for path, spec in pending.items():
            _log.info("  scoring %s", path)
            scores, content = score_captures(runs[spec.workdir].model, captures), io.BytesIO()
            np.savez_compressed(content, header=headers[path], **scores._asdict())
            write_file(path, content.getvalue())


def _create_run_specs(context: Context, method: Method) -> list[RunSpec]:
    """Training never reads a test directory, so that it cannot influence a model."""
    specs = context.create_run_specs(method.overrides, method.preset, open_set=True)
    if not _get_test_directory(context):
        return specs
    data = {
        "data.strangers": specs[0].config.data.strangers,
        "data.test_path": "",
        "data.test_fraction": 0,
    }
    return context.create_run_specs({**method.overrides, **data}, method.preset, open_set=False)


def _get_test_directory(context: Context) -> Path | None:
    data = context.load_config().data
    has_directory = data.path and data.test_path and data.split != "random"
    return Path(data.test_path) if has_directory else None


def _load_test_captures(context: Context) -> list[LabeledCapture]:
    if (directory := _get_test_directory(context)) and (
        captures := _read_test_directory(directory)
    ):
        return captures
    test = context.load_task(preset="default", open_set=True).test
    groups = group_indices(encode_streams(test))
    return [(str(test.device[rows[0]]), convert_to_capture(test[rows])) for rows in groups]


@functools.lru_cache(maxsize=1)
def _read_test_directory(directory: Path) -> list[LabeledCapture]:
    return [
        (path.relative_to(directory).parts[0], capture)
        for path, capture in iter_captures(directory, [])
        if path.parent != directory
    ]


def _hash_captures(captures: Sequence[LabeledCapture]) -> str:
    digest = hashlib.sha256()
    for device, capture in captures:
        digest.update(device.encode() + capture.csi.tobytes())
    return digest.hexdigest()


def _is_current(path: Path, header: np.ndarray) -> bool:
    if not path.exists():
        return False
    with np.load(path) as arrays:
        return np.array_equal(arrays["header"], header)


def _read_scores(path: Path, provenance: str) -> TaskScores:
    if not path.exists():
        raise InputError(
            f"{path}: there is no such score file. Run without --report-only, or select the "
            "finished runs with --method and --seeds."
        )
    with np.load(path) as arrays:
        if (stored := str(arrays["header"][0])) != provenance:
            raise InputError(
                f"{path}: was scored with another --scale or other --config flags: {stored}. Give "
                "the same ones."
            )
        return TaskScores(**{name: arrays[name] for name in TaskScores._fields})
