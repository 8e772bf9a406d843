"""From an integer Program to Codelets and host steps: fusion, loops, layouts and SIMD instructions."""
