"""Python programs as a second driver of the same steps, and the API for running things from code."""
