"""One module for each framework. An adapter only translates: persisting and restoring stay in `ckpt`."""
