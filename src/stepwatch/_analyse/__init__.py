"""Measures: what ran when, and what it cost. Draws no conclusions."""
