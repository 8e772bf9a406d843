"""From a Kernel to its loop nest: the choice of vectors, tiles and tasks, and the recipes that apply it."""
