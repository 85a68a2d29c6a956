"""Builds the one report object that every renderer draws from."""
