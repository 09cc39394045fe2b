"""The loop, one step, devices, the order of the data, and the output folder."""
