"""What people type. Each module adds its commands to the parser, and imports the rest only when run."""
