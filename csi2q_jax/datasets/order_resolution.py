"""Determines the component order of Nexmon captures from the evidence of a whole data set."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.component_order import (
    apply_component_order,
    resolve_component_order,
    swap_components,
)
from csi2q_jax.captures.quality import select_strongest_antenna
from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.order_likelihood import detect_swap, fit_precision
from csi2q_jax.datasets.scanning import DirectoryScan
from csi2q_jax.errors import InputError

ORDER_REMEDY = (
    "State it as real_first or imaginary_first with --component-order (data.component_order in "
    "training, component_order= in Python)."
)


def resolve_captures(
    captures: Sequence[Capture], names: Sequence[str], component_order: ComponentOrder = "unknown"
) -> list[Capture]:
    """Determines the order of each capture that its reader left "unknown".

    Args:
        captures: The captures of a data set.
        names: Their file names, for the error message.
        component_order: The order that the user states for those captures. Without it, the
            evidence is each capture's own delay profile, then its likelihood under the covariance
            of the determined captures, and then the pooled delay profiles.

    Returns:
        The captures. For each receiver type, either none or all are "unknown".

    Raises:
        InputError: Some captures of a receiver type are determined, and others cannot be.
    """
    if component_order != "unknown":
        return [
            apply_component_order(x, component_order) if x.component_order == "unknown" else x
            for x in captures
        ]
    resolved = [
        resolve_component_order([x])[0] if x.component_order == "unknown" else x for x in captures
    ]
    for receiver in {x.receiver for x in resolved if x.component_order == "unknown"}:
        members = {index: x for index, x in enumerate(resolved) if x.receiver == receiver}
        references = [
            select_strongest_antenna(np.ascontiguousarray(x.csi))[:, None]
            for x in members.values()
            if x.component_order != "unknown"
        ]
        if not references or (precision := fit_precision(np.concatenate(references))) is None:
            continue
        for index, capture in members.items():
            if capture.component_order != "unknown":
                continue
            if (is_swapped := detect_swap(precision, capture.csi)) is not None:
                order: ComponentOrder = "imaginary_first" if is_swapped else "real_first"
                resolved[index] = apply_component_order(capture, order)
    try:
        return resolve_component_order(resolved, names)
    except InputError as error:
        raise InputError(f"{error} {ORDER_REMEDY}") from None


def resolve_scans(
    scans: Sequence[DirectoryScan], component_order: ComponentOrder = "unknown"
) -> list[DirectoryScan]:
    """Applies `resolve_captures` to data directories together.

    Args:
        scans: The training directory, followed by any test directories. To save memory, the
            samples of their frames are corrected in place.
        component_order: As for `resolve_captures`.

    Returns:
        The corrected scans. If any order remains unknown, the first scan has a problem for it.
    """
    records = [record for scan in scans for record in scan.records]
    if all(record.component_order != "unknown" for record in records):
        return list(scans)
    names = [str(record.file) for record in records]
    try:
        captures = resolve_captures([*map(_make_sample_capture, records)], names, component_order)
    except InputError as error:
        return _add_problem(scans, Problem("error", "mixed-component-order", str(error)))
    orders = {name: x.component_order for name, x in zip(names, captures, strict=True)}
    scans = [_apply_orders(scan, orders) for scan in scans]
    if files := tuple(name for name, order in orders.items() if order == "unknown"):
        message = (
            f"{format_list(files)}: neither the header nor the CSI shows whether this Nexmon "
            "firmware stores the real or the imaginary part first. All captures are taken to have "
            f"the same order, and a model may refuse those of other firmware. {ORDER_REMEDY}"
        )
        return _add_problem(scans, Problem("warning", "unknown-component-order", message, files))
    return scans


def _make_sample_capture(record: CaptureRecord) -> Capture:
    frame_count, _, subcarrier_count = record.csi.shape
    return Capture(
        csi=record.csi,
        mac=np.full(frame_count, record.mac),
        time=np.zeros(frame_count),
        format="",
        receiver=record.receiver,
        measured=np.ones(subcarrier_count, bool),
        skipped={},
        component_order=record.component_order,
        has_ambiguous_header=record.has_ambiguous_header,
    )


def _apply_orders(scan: DirectoryScan, orders: dict[str, ComponentOrder]) -> DirectoryScan:
    if scan.frames is None:
        return scan
    records, capture_rows = [], scan.frames.group_rows_by_capture()
    for record in scan.records:
        order, csi = orders[str(record.file)], record.csi
        if order == "imaginary_first" and record.component_order == "unknown":
            csi, rows = swap_components(csi), capture_rows[str(record.file)]
            scan.frames.samples[rows] = swap_components(scan.frames.samples[rows])
        records.append(dataclasses.replace(record, csi=csi, component_order=order))
    component_orders = {str(record.file): record.component_order for record in records}
    frames = dataclasses.replace(scan.frames, component_orders=component_orders)
    return dataclasses.replace(scan, frames=frames, records=records)


def _add_problem(scans: Sequence[DirectoryScan], problem: Problem) -> list[DirectoryScan]:
    return [dataclasses.replace(scans[0], problems=[*scans[0].problems, problem]), *scans[1:]]
