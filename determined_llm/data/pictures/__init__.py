"""Reads the pictures that rows refer to.

- `decoding` turns a picture's bytes into upright RGB pixels, or refuses them.
- `files` makes a `Picture` of a file or of bytes, and gives it to a model, a server or a page.
"""
