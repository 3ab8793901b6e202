"""The soak test, which `make soak` runs outside CI."""
