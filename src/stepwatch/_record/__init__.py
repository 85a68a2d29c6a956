"""Runs inside the user's process. Uses the standard library alone, and never imports torch first."""
