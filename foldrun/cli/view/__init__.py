"""What a person sees in the terminal. Only `live` imports rich, which is slow to load."""
