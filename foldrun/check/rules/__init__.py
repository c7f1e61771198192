"""What loading does not find by itself, a family of rules to a file."""
