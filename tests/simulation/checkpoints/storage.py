from slurmflash.store import FOLDER, Store


class DictStore(Store):
    """`created` is told of each write-once record."""

    def __init__(self, root, created):
        super().__init__(root, 0)
        self.files = {}
        self._created = created

    def put(self, key, data):
        self.files[key] = bytes(data)

    def create(self, key, data, *, private=False):
        if key not in self.files:
            self.files[key] = data
            self._created(key)
        return self.files[key] == data

    def get(self, key, start=0, length=None):
        return self.files[key][start:][:length] if key in self.files else None

    def list(self, folder="", *, sizes=False):
        prefix, found = f"{folder}/" if folder else "", {}
        for key, data in self.files.items():
            if key.startswith(prefix):
                name, below, _ = key[len(prefix) :].partition("/")
                found[name] = FOLDER if below else len(data)
        return found

    def delete(self, key):
        self.files.pop(key, None)

    def ensure(self, *, parents=True):
        pass

    def discard_folder(self, folder):
        pass


DictStore.__abstractmethods__ = frozenset()  # the simulated nodes move no bulk data
