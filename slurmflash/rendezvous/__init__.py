"""Who is in the world. Only `driver` and `control` touch a store, a socket or a clock; see docs/architecture.md."""
