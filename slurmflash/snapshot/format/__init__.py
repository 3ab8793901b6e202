"""What a snapshot is made of: its records, its indexes, and the bytes that stock PyTorch reads. No I/O."""
