"""Agents and flows in markdown."""
