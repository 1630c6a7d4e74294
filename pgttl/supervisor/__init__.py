"""The process that says "now"."""
