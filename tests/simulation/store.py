from collections import Counter, defaultdict

from slurmflash.store.base import FOLDER


class SimulatedStore:
    """Writes are atomic. A read with a `lag` misses what was written in the last `lag` seconds."""

    def __init__(self, clock, created):
        self.folders = defaultdict(dict)  # of names, to (data, when written, the data before)
        self.requests = Counter()
        self.names_listed = 0
        self._clock = clock
        self._created = created

    def call(self, call, lag=0.0):
        self.requests[call.method] += 1
        if call.method == "list":
            return self.list(call.key, lag)
        if call.method == "get":
            return self.get(call.key, lag)
        if call.method == "create":
            if self.get(call.key) is None:
                self.put(call.key, call.data)
                self._created(call.key, call.data)
            return self.get(call.key) == call.data
        if call.method in ("put", "stamp"):
            self.put(call.key, call.data)
        elif call.method == "delete":
            self.delete(call.key)
        else:
            assert call.method == "discard_folder", call
        return None

    def get(self, key, lag=0.0):
        folder, _, name = key.rpartition("/")
        if entry := self.folders[folder].get(name):
            return entry[2] if lag and entry[1] > self._clock() - lag else entry[0]
        return None

    def put(self, key, data):
        folder, _, name = key.rpartition("/")
        self.folders[folder][name] = (data, self._clock(), self.get(key))

    def delete(self, key):
        folder, _, name = key.rpartition("/")
        self.folders[folder].pop(name, None)

    def list(self, folder, lag=0.0):
        files = self.folders[folder]
        if lag:
            files = [name for name, (_, when, before) in files.items() if before or when <= self._clock() - lag]
        names = dict.fromkeys(files, 0)
        if folder == "rdzv/marks":
            inner = [path for path, files in self.folders.items() if files and path.startswith(f"{folder}/")]
            names |= {path.rpartition("/")[2]: FOLDER for path in inner}
        self.names_listed += len(names)
        return names

    def keys(self):
        return [f"{folder}/{name}" for folder, files in self.folders.items() for name in files]
