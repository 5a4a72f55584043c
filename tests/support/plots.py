"""A run ends by drawing its plot, which is a third of a tiny run's time. Few tests look at it."""

import os

from pulse_train.reporting.trackers import plot

#: Set for the tests that want the picture. Unlike a patch, it reaches their ranks too.
WANTED = "PULSE_TRAIN_TEST_PLOTS"


def draw_if_wanted(title, panels, draw=plot._draw):
    return draw(title, panels) if WANTED in os.environ else b"<svg/>"


def draw_only_wanted_plots():
    """For this process and its forks. A command in a process of its own still draws."""
    plot._draw = draw_if_wanted
