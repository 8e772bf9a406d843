"""From a Kernel to its loop nest: the choice of blocks, teams and tiles, and the recipes that apply it."""
