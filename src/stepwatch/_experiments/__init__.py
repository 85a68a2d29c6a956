"""Tools that run code in order to measure it: timer, bench, sweep and tune."""
