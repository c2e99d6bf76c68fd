"""`make demo`: train on simulated days, test on another, and detect spoofed MAC addresses.

Usage: python examples/demo.py [WORKDIR [CONFIG]]
"""

import contextlib
import io
import itertools
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from csi2q_jax import cli
from csi2q_jax.cli.process import prepare_process

if TYPE_CHECKING:
    from csi2q_jax.config.schema import Settings
    from csi2q_jax.datasets.frames import Frames

type Event = dict[str, Any]


def main(workdir_name: str = "runs/demo", config_path: str = "configs/demo.py") -> None:
    """Runs the demo in `workdir_name`, with the simulator settings of `config_path`."""
    # This must precede the import of JAX.
    prepare_process()
    from csi2q_jax import load_config
    from csi2q_jax.config.overrides import parse_settings
    from csi2q_jax.training.simulation import list_simulated_unknown_devices, simulate_target_frames

    workdir, settings = Path(workdir_name), parse_settings(load_config(config_path))
    simulator, directory = settings.simulator, workdir / "captures"
    back_up_other_run(workdir, settings)
    print(
        f"1. Enroll {simulator.devices} simulated devices on {simulator.days - 1} days. Test on "
        f"another day, with {simulator.strangers} unknown units of the same models.\n"
    )
    run_command("train", "--config", config_path, "--workdir", workdir)

    train, test = simulate_target_frames(settings)
    unknown_devices = list_simulated_unknown_devices(settings)
    write_directory(directory / "train", train[~np.isin(train.device, unknown_devices)])
    write_directory(directory / "test", test)
    macs = dict(zip(test.device.tolist(), test.mac.tolist(), strict=True))
    enrolled = [name for name in macs if name not in unknown_devices]

    print("\n2. On the test day, each enrolled device transmits under its own MAC address.\n")
    write_traffic(directory / "genuine.npz", test, {macs[name]: name for name in enrolled})
    events = watch_capture(workdir / "model", directory / "genuine.npz")
    print(f"\nGenuine devices: {summarize_events(events)}")

    print("\n3. Unknown devices spoof those addresses.\n")
    # Models repeat in order, so the first round pairs units of one model, and the next does not.
    attackers = {
        name: unknown_devices[sum(divmod(index, len(unknown_devices))) % len(unknown_devices)]
        for index, name in enumerate(enrolled)
    }
    write_traffic(directory / "spoofed.npz", test, {macs[x]: attackers[x] for x in enrolled})
    events = watch_capture(workdir / "model", directory / "spoofed.npz")
    by_kind: dict[str, list[Event]] = {"the same model": [], "another model": []}
    for event in events:
        models = {name.partition("-")[0] for name in (event["device"], attackers[event["device"]])}
        by_kind["the same model" if len(models) == 1 else "another model"].append(event)
    print()
    for kind, kind_events in by_kind.items():
        print(f"Spoofed by a unit of {kind}: {summarize_events(kind_events)}")
    print(
        "\nAll of this is simulated; docs/results.md has results on real devices. Try next:\n"
        "  source .venv/bin/activate\n"
        f"  csi2q identify {workdir}/model {directory}/test/{enrolled[0]}/*.npz --window 100\n"
        f"  csi2q check {directory}/train"
    )


def back_up_other_run(workdir: Path, settings: Settings) -> None:
    """Renames a `workdir` that holds a run with other settings, such as an earlier release's."""
    from csi2q_jax.training.workdir import WorkdirInUseError, require_same_settings

    try:
        require_same_settings(workdir, settings)
    except WorkdirInUseError:
        paths = (workdir.with_name(f"{workdir.name}.{number}") for number in itertools.count(1))
        backup = workdir.rename(next(path for path in paths if not path.exists()))
        print(f"{workdir} held another run, which is now in {backup}.\n")


def run_command(*arguments: str | Path, output: TextIO | None = None) -> None:
    """Prints a `csi2q` command and runs it, with its standard output in `output` if given."""
    words = [str(argument) for argument in arguments]
    print("$ csi2q", shlex.join(words), flush=True)
    with contextlib.redirect_stdout(output or sys.stdout):
        exit_status = cli.main(words)
    if exit_status:
        sys.exit(exit_status)


def watch_capture(model_path: Path, capture_path: Path) -> list[Event]:
    """Runs `csi2q watch`, prints one event for each address, and returns all events."""
    output = io.StringIO()
    run_command("watch", model_path, capture_path, "--no-table", output=output)
    events = [*map(json.loads, output.getvalue().splitlines())]
    print("(for each address, the first verdict other than unknown, or else the last line)")
    for mac in sorted({event["mac"] for event in events}):
        history = [event for event in events if event["mac"] == mac]
        print(json.dumps(next((x for x in history if x["verdict"] != "unknown"), history[-1])))
    return events


def summarize_events(events: list[Event]) -> str:
    """Counts the addresses that had a verdict at any time, so that no brief error is hidden."""
    address_count = len({event["mac"] for event in events})
    genuine_count, alert_count = (
        len({event["mac"] for event in events if event["verdict"] == verdict})
        for verdict in ("genuine", "impostor")
    )
    return (
        f"of {address_count} addresses, {genuine_count} were verified as genuine and "
        f"{alert_count} raised an impostor alert."
    )


def write_directory(directory: Path, frames: Frames) -> None:
    """Writes each capture of `frames` to `directory`/DEVICE/NAME.npz."""
    for name, rows in frames.group_rows_by_capture().items():
        write_capture(directory / f"{name}.npz", frames[rows], frames.mac[rows])


def write_traffic(path: Path, frames: Frames, transmitters: dict[str, str]) -> None:
    """Writes one capture in which each address of `transmitters` is used by the given device."""
    rows = [np.flatnonzero(frames.device == name) for name in transmitters.values()]
    macs, selected = np.repeat(list(transmitters), [*map(len, rows)]), np.concatenate(rows)
    order = np.argsort(frames.time[selected], kind="stable")
    write_capture(path, frames[selected[order]], macs[order])


def write_capture(path: Path, frames: Frames, macs: np.ndarray) -> None:
    """Writes `frames` in the array format of docs/arrays.md."""
    from csi2q_jax.phy.ofdm import SUBCARRIERS

    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, csi=frames.samples, mac=macs, time=frames.time, subcarriers=SUBCARRIERS)


if __name__ == "__main__":
    main(*sys.argv[1:])
