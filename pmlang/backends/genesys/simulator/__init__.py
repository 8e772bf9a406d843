"""Reading, executing, timing and pricing words, and running the host's steps between them."""
