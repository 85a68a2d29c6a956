"""Runs inside the user's process. Uses the standard library alone, and never imports torch first.

boot starts a session. hooks, in torch, call it. It counts steps, and has the recorder write marks. The recorder's
windows add a mark for each line, its device clock an event for each mark, and its sampler writes all to the disk.
"""
