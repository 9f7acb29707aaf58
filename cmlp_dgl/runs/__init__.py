"""The run directory: its files and formats, locking, checkpoints and migrations."""
