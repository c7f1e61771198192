"""The tools that come with foldrun."""
