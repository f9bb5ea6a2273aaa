"""Reads rows from files and Hub data sets, and says what their columns mean.

Start at `sources.open_source`. It asks `finding` and `splits` for a source's files, or `hub` for a
data set. `formats` opens each file and hands it to its reader (`json_rows`, `tables`,
`long_texts`). Every reader yields the types in `rows`, and `sampling` takes a `fraction` of them.
`endings` says what a name alone tells.
`matching` then recognises a row's columns, and `layouts` makes a chat, a pair or a text of the row.
It leaves the rows of the Berkeley Function Calling Leaderboard to `leaderboard`.
"""
