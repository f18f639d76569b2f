"""Ratios of kprep's speed to that of the usual alternatives, measured in one process."""
