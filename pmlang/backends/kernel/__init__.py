"""From a Program to Kernels, for every target: writes, fusion, layouts, and the analyses of what it makes."""
