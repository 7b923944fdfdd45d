"""The GPU bundle. Each part compiles its programs in `prepare`, and uses them in `list_jobs`."""
