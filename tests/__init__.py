"""Test processes and the workers that they start all import this first."""

import gc

# With TensorFlow loaded, the default thresholds spend a tenth of the time looking for garbage.
gc.set_threshold(200_000, 10, 10)
