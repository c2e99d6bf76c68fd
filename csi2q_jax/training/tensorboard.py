"""Learning curves as TensorBoard event files."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from csi2q_jax.utils.paths import StoragePath, list_directory, remove_path
from csi2q_jax.utils.temporary import write_atomically

_FILE_PREFIX = "events.out.tfevents."


def write_scalars(
    workdir: StoragePath, phase: str, curves: Mapping[str, Sequence[float | None] | np.ndarray]
) -> None:
    """Replaces a phase's event files.

    Args:
        workdir: The run's directory.
        phase: The phase's name.
        curves: Its learning curves so far, including "step". None and NaN are skipped.

    Raises:
        WriteError: The file cannot be written. The earlier one is kept.
    """
    # SummaryWriter writes from a thread, whose errors never reach the caller.
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import scalar

    now = time.time()
    events = [
        Event(wall_time=now, file_version="brain.Event:2"),
        # This makes a running TensorBoard discard the points of the earlier file.
        Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)),
    ]
    for name in sorted(curves.keys() - {"step"}):
        for step, value in zip(curves["step"], curves[name], strict=True):
            if step is not None and value is not None and math.isfinite(value):
                events.append(Event(wall_time=now, step=int(step), summary=scalar(name, value)))
    path = workdir / "tensorboard" / phase / f"{_FILE_PREFIX}{now:.6f}"
    with (
        write_atomically(path) as temporary_path,
        contextlib.closing(RecordWriter(str(temporary_path.absolute()))) as writer,
    ):
        for event in events:
            writer.write(event.SerializeToString())
    for file in list_directory(path.parent):
        if file.name.startswith(_FILE_PREFIX) and file != path:
            remove_path(file)
