"""IQ files as SDR tools, WiSig and the CSI²Q authors write them."""

import json

import numpy as np
from scipy.io import savemat

from tests.phy.waveforms import make_recording


def convert_to_int16(signal, order="<"):
    return np.round(signal.view(np.float32) * 2**15).astype(f"{order}i2")


def write_sigmf(stem, signal, sample_rate, datatype="cf32_le"):
    stem.parent.mkdir(parents=True, exist_ok=True)
    data = (
        signal if datatype == "cf32_le" else convert_to_int16(signal, "<>"[datatype.endswith("be")])
    )
    data.tofile(stem.with_suffix(".sigmf-data"))
    fields = {"core:datatype": datatype, "core:sample_rate": sample_rate, "core:version": "1.0.0"}
    metadata = {"global": fields, "captures": [{"core:sample_start": 0}], "annotations": []}
    path = stem.with_suffix(".sigmf-meta")
    path.write_text(json.dumps(metadata))
    return path


def write_cells(path, packets, name="packet_log"):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = np.empty((1, len(packets)), object)
    for index, packet in enumerate(packets):
        cells[0, index] = packet[:, None]
    savemat(path, {name: cells})
    return path


def build_compact_wisig(packets=3):
    """Builds two transmitters and two receivers. Equalized packets have twice the amplitude."""
    head = make_recording([0], 400, up=5, down=4)[:256]
    plain = np.tile(np.stack([head.real, head.imag], axis=-1), (packets, 1, 1))
    return {
        "tx_list": ["1-1", "20-7"],
        "rx_list": ["8-8", "19-2"],
        "capture_date_list": ["2021_03_01"],
        "equalized_list": [0, 1],
        "data": [
            [[[plain, 2 * plain]], [[[], []]]],
            [[[np.zeros((0, 256, 2))] * 2], [[plain.copy(), 2 * plain]]],
        ],
    }
