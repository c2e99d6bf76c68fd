import numpy as np
import pytest

from csi2q_jax.watching.windows import BlockWindow, SlidingWindow, collect_rows, sum_rows


@pytest.mark.parametrize("seed", range(3))
def test_sliding_sums_equal_those_of_a_list_however_the_stream_is_divided(seed):
    rng = np.random.default_rng(seed)
    rows, owners = rng.integers(100, size=(900, 3)).astype("f4"), rng.integers(3, size=900)
    windows, histories = [SlidingWindow() for _ in range(3)], [[], [], []]
    for batch in np.split(np.arange(900), np.sort(rng.integers(900, size=12))):
        spans, expected = [], []
        for index, row in enumerate(batch):
            window, history = windows[owners[row]], histories[owners[row]]
            if rng.random() < 0.003:
                window.clear()
                history.clear()
            window.add_frame(rows[batch], index, (0, row, 0, True, 0))
            history.append(row)
            assert window.first_frame[1] == history[-100:][0]
            if rng.random() < 0.2:
                spans.append(window.take_snapshot())
                expected.append(rows[history[-100:]].sum(0))
        table, indices = collect_rows(rows[batch], windows, spans)
        np.testing.assert_array_equal(sum_rows(table, indices), np.reshape(expected, (-1, 3)))
    assert all(len(x.rows) <= 100 for x in windows)


def test_block_window_sums_the_frames_from_its_first_one():
    rows, window = np.arange(700.0).reshape(350, 2), BlockWindow()
    for index in range(350):
        window.add_frame(rows, index, (0, index, 0, True, 0))
        first = window.first_frame[1]
        assert min(index + 1, 100) <= len(window) == index + 1 - first <= 200
        np.testing.assert_array_equal(window.take_snapshot(), rows[first : index + 1].sum(0))
    np.testing.assert_array_equal(rows.ravel(), np.arange(700))
