"""Keeps `tune`'s trial runs from changing the user's files. `choice.py` has the three guards, strongest first."""
