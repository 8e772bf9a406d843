"""From a loop nest to WGSL."""
