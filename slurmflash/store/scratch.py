"""Removes a folder that slurmflash has made for its own use."""

from slurmflash.store.base import FOLDER, Store


def remove_tree(store: Store, folder: str) -> None:
    for name, size in store.list(folder).items():
        if size == FOLDER:
            remove_tree(store, f"{folder}/{name}")
        else:
            store.delete(f"{folder}/{name}")
    store.discard_folder(folder)
