"""What people read about a run: its status, and the report. All of it comes from the store alone."""
