"""Starts the user's command with recording switched on."""
