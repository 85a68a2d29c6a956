"""Measures a profiler trace: one analysis for saved traces and for `--ops`."""
