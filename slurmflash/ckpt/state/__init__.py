"""A script's state as a tree of plain values and a list of tensors."""
