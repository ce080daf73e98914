"""The placed dialect from Python: its types, builders, SBP rules and reference interpreter."""
