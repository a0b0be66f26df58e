"""The twelve image descriptors. Each maps a float64 patch with values from 0 to 1 to named measures."""
