"""Errors, messages, and the safe writing of files. Nothing here knows about detection."""
