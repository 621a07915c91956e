"""Commands."""

COMMANDS: dict = {}
