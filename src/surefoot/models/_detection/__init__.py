"""What detectors of every kind share. Shapes never depend on values, so nothing waits for the GPU."""
