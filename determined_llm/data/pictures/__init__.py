"""Reads the pictures that rows refer to.

- `written` recognises the ways in which rows give a picture, and `scanning` finds a source's.
- `rows` puts a row's pictures into its turns, and `read_ahead` reads those of the next rows.
- `files` makes a `Picture` of a file or of bytes, and gives it to a model, a server or a page.
- `decoding` turns a picture's bytes into upright RGB pixels, or refuses them.
- `embedded` keeps copies of the pictures that lie inside rows.
- `thumbnails` makes a report's small pictures.
"""
