"""The parts of `scripts/opinfo.py`."""
