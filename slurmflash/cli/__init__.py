"""What people type. A module's `add_to` adds its commands, which import the rest only when run."""
