"""The shared operator tester. `test_every_op.py` runs it over every spec in `specs/`."""
