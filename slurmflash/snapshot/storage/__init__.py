"""The checkpoint folder: commits, retention, rollbacks and the archive."""
