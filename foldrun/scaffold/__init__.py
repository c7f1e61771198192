"""Starter files. Nothing here overwrites what exists."""
