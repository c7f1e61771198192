"""Append-only events, and the record that is kept from them."""
