"""From tiled Codelets to addresses, words and their JSON description."""
