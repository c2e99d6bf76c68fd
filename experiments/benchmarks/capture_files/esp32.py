"""Builders of ESP32 tables. They write the layouts from ESP-IDF's guide, not from the reader's."""

import numpy as np

from experiments.benchmarks.capture_files.builders import MAC_PATTERN, SUBCARRIERS

RX_CONTROL_NAMES = (
    "mac,rssi,rate,sig_mode,mcs,bandwidth,smoothing,not_sounding,aggregation,stbc,fec_coding,sgi,"
    "noise_floor,ampdu_cnt,channel,secondary_channel,local_timestamp,ant,sig_len,rx_state"
)
HEADERS = {
    "csi-tool": f"type,role,{RX_CONTROL_NAMES},real_time_set,real_timestamp,len,CSI_DATA",
    "esp-csi": f"type,id,{RX_CONTROL_NAMES},len,first_word,data",
}


def interleave_parts(values):
    """Rounds complex rows to buffers of (imaginary, real) integers."""
    return np.stack([values.imag, values.real], -1).round().astype(int).reshape(len(values), -1)


def build_l_ltf_buffers(csi, *, is_ascending=False, first_word_invalid=False, null_value=0):
    """Places [frames, 1, 52] CSI among the 64 FFT bins."""
    bins = np.full((len(csi), 64), null_value, complex)
    bins[:, SUBCARRIERS + 32 if is_ascending else SUBCARRIERS] = csi[:, 0]
    bins[:, : 2 * first_word_invalid] = 96 + 38j
    return interleave_parts(bins)


def build_esp32_log(csi, mac=MAC_PATTERN, time=None, *, tool="csi-tool", secondary=0, first_word=1):
    """Writes rows without a header. The null subcarriers hold a nonzero value."""
    buffers = build_l_ltf_buffers(
        csi, is_ascending=secondary > 0, first_word_invalid=first_word, null_value=5 - 9j
    ).tolist()
    seconds = 1 + 0.01 * np.arange(len(csi)) if time is None else np.asarray(time)
    ticks = np.round(seconds * 1e6).astype(np.int64).astype(np.int32).tolist()
    rows = []
    for i, address in enumerate(np.broadcast_to(mac, len(csi)).tolist()):
        radio = f"{address.upper()},-52,11,1,0,0,1,1,0,0,0,0,-98,0,8,{secondary},{ticks[i]},0,38,0"
        if tool == "csi-tool":
            rows.append(f"CSI_DATA,AP,{radio},0,0.25,384,[{' '.join(map(str, buffers[i]))} ]\n")
        else:
            rows.append(f'CSI_DATA,{i},{radio},128,{first_word},"{buffers[i]}"\n')
    return "".join(rows).encode()


def build_table(header, row_template, buffers, separator=",", value_format="{}"):
    """Formats `row_template` with each buffer's `values`, `length` and row `index`."""
    rows = [
        row_template.format(
            values=separator.join(map(value_format.format, buffer)),
            length=len(buffer),
            index=index,
            mac=MAC_PATTERN,
        )
        for index, buffer in enumerate(np.asarray(buffers).tolist())
    ]
    return "".join(f"{row}\n" for row in [*filter(None, [header]), *rows]).encode()


def build_wifi6_log(buffers, channel=11, rx_format=2):
    """Writes esp-csi's rows for the C5, C6 and C61."""
    fields = f"-62,11,-97,22,46,{channel},100{{index}}000,47,{rx_format}"
    return build_table(
        "", f'CSI_DATA,{{index}},{{mac}},{fields},{{length}},0,"[{{values}}]"', buffers
    )
