#!/usr/bin/env python3
"""Has TensorBoard itself read the folder that the suite's test of event files wrote to SUITE_EVENTS."""

import io
import sys

from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main() -> None:
    events = EventAccumulator(sys.argv[1]).Reload()
    assert [(event.step, event.value) for event in events.Scalars("größe")] == [(1, 0.0), (2, -1.5)]
    assert [event.step for event in events.Scalars("training/loss")] == [2, 3, 4, 6]
    histogram = events.Histograms("weights")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.num, histogram.sum) == (0, 127, 128, 8128)
    assert histogram.bucket == [2] * 64
    image = Image.open(io.BytesIO(events.Images("picture")[0].encoded_image_string))
    assert (image.size, image.getpixel((1, 0))) == ((2, 1), (51, 153, 255))


if __name__ == "__main__":
    main()
