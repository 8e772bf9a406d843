"""Finding and probing adapters, and running a plan's steps on one through wgpu."""
