"""The one service behind every front end: start, drive, resume and read runs."""
