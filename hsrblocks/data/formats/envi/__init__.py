"""The ENVI format: a raw binary array and a text header."""
