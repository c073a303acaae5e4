"""Plots of nothing raise an error that names the cause."""

import pytest

import ppfkit
from ppfkit import plots


@pytest.mark.parametrize("plot", [plots.gap_histogram, plots.qq])
def test_data_without_scored_events_raises(plot):
    with pytest.raises(ValueError, match="no scored event"):
        plot(ppfkit.APPLSTM(hidden=2), ppfkit.read_events([[1.0], [2.0]]))


def test_learning_curve_of_an_untrained_model_raises():
    with pytest.raises(ValueError, match=r"model\.curve is empty"):
        plots.learning_curve(ppfkit.APPLSTM(hidden=2))


def test_intensity_of_no_events_raises():
    with pytest.raises(ValueError, match="most must be positive, not 0"):
        plots.intensity(ppfkit.APPLSTM(hidden=2), ppfkit.read_events([[1.0, 2.0]]), most=0)
