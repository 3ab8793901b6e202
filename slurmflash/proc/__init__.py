"""Starting, warming and ending workers, and carrying their output."""
