"""Shows a report: terminal, page, Perfetto."""
