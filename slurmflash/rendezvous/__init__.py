"""Who is in the world. Only `driver` touches a store, a socket or a clock; see docs/architecture.md."""
