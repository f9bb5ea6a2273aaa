"""Files on a disk or in object storage, written so that a kill cannot leave one half done.

- `paths` turns a name such as `out/rows.jsonl` or `s3://bucket/rows.jsonl` into a `StoredPath`.
- `interface` defines `StoredPath`. `disk` and `remote` hold its two implementations.
- `buckets` makes the clients for S3, GCS and Azure, and finds their credentials.
- `files` writes whole files and folders on a disk, and `locks` gives each output one writer.
- `checksums` detects damaged files, and puts a checksum into JSON files.
- `listing` builds folders that list their files with checksums.
"""
