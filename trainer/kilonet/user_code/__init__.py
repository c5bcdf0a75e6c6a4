"""The user's own Python code: keeping a copy of it, running that copy, and saying where it went wrong."""

from kilonet.user_code.function import UserFunction, capture, handed

__all__ = ["UserFunction", "capture", "handed"]
