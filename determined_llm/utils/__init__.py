"""Small tools that every other package may import.

- `errors` has `UserError` and its kinds, and helpers for wording a message.
- `outages` tells a busy service or a full disk from a mistake of the user's.
- `console` has the log and the table printer.
- `libraries` checks for optional libraries, and sets up those that every job uses.
- `own_functions` loads a user's Python function, and keeps it from ending the process.
- `strict_json` writes JSON that every parser reads.
- `trees` reads and writes YAML, and flattens, compares and merges nested mappings.
- `secrets` recognises credentials in variables and files.
"""
