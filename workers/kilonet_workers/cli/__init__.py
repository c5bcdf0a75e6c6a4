"""The kilonet command."""
