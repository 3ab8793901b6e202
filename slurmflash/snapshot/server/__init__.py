"""What a node offers its own workers and the other nodes."""
