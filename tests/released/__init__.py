"""Holds that what was written for, or by, the release 42976fa still works."""
