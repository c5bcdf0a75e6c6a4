"""Signals, and noticing that a process has died or stalled."""
