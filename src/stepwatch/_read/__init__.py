"""Turns files into columns: recordings, profiler traces and GPU logs."""
