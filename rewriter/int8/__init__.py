"""--int8: a float model and a calibration cache.

A tensor's *reach* is the largest magnitude that it can hold in INT8: 127 times its scale.
"""

STEPS = 127
