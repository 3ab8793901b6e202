"""What a load is going to do. It is worked out in full first, so that a mismatch is found before anything changes."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from slurmflash.ckpt.load.aliases import Aliases, has_data, writable
from slurmflash.ckpt.load.held import holds_objects
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import shards, values
from slurmflash.ckpt.state.notes import Notes, Start
from slurmflash.ckpt.state.objects import Parameters
from slurmflash.errors import StateError
from slurmflash.snapshot.format import index

_NAMED = 5


class Tensors(Protocol):
    """Where the data comes from: see `reader.SourceReader`."""

    name: str

    @property
    def partitioned(self) -> Collection[str]: ...
    @property
    def notes(self) -> Notes: ...
    def describe(self, key: str) -> index.Item: ...
    def reads(self, key: str, box: shards.Box, target: torch.Tensor) -> list[Any]: ...
    def execute(self, reads: list[Any]) -> None: ...


class LoadPlan:
    def __init__(self, reader: Tensors, skip: Collection[str], *, strict: bool, casts: bool) -> None:
        self.reader = reader
        self.notes = reader.notes
        self.skip = skip
        self.strict = strict
        self.casts = casts
        self.aliases = Aliases(self.notes)
        self.parameters = Parameters({})
        self.same_start: bool | None = None  # as the script that saved, by `Start`; None if that is not known
        self.same_options = False  # whether its namespaces and configs began with the same names too
        self.on_cpu = True  # where new tensors go that have nothing to take after
        self.first: list[Callable[[], Any]] = []
        self.reads: list[Any] = []
        self.actions: list[Callable[[], Any]] = []
        self.last: list[Callable[[], Any]] = []

    def aim_at(self, state: Mapping[Any, Any], start: Start | None) -> None:
        # Checkpoints without notes have FSDP1's gathered state dict.
        self.parameters, self.on_cpu = Parameters(state, gathered=not self.notes), False
        if start and "start" in self.notes:
            self.same_start = not set(start.fingerprints).isdisjoint(self.notes["start"])
            self.same_options = start.options == self.notes.get("options")

    def run(self) -> None:
        for action in self.first:
            action()
        self.reader.execute(self.reads)
        for action in self.actions + self.last:
            action()

    def skipped(self, saved: Saved, key: Any) -> bool:
        return bool(self.skip) and saved.path_of(key) in self.skip

    def skips_below(self, saved: Saved) -> bool:
        return any(key.startswith(f"{saved.path}.") for key in self.skip)

    def due(self, saved: Saved) -> list[Any]:
        return [key for key in saved.due_names() if not self.skipped(saved, key)] if self.strict else []

    def keys(self, known: Mapping[Any, Any], saved: Saved, *, makes: bool) -> list[Any]:
        """Those that a container of tensors or objects has afterwards. If it `makes` new entries, as a defaultdict
        does, they may be objects. docs/checkpoints.md has the rules as a table."""
        top, keyed = not saved.path, saved.tag in index.MAPPINGS
        in_training = bool(self.same_start) and not (top and self.notes.get("rebuilt"))  # did all differences arise
        grows = in_training or (not top and "objects" in self.notes)
        shrinks = in_training or (grows and not keyed)
        stored = saved.due_names() if keyed else saved.names()
        extra = [key for key in stored if key not in known and not self.skipped(saved, key)]
        extra = extra if self.strict or in_training else []
        gained = {key for key in extra if grows and (makes or not self.has_objects(saved.path_of(key)))}
        wanted = [key for key in known if not self.skipped(saved, key)]
        absent = [key for key in wanted if not saved.has(key, anyones=keyed and not in_training)]
        lost = {key for key in absent if shrinks and not holds_objects([known[key]], tensors=False)}
        missing = [key for key in absent if key not in lost and not saved.has(key)]
        self.check_keys(saved, missing, [key for key in extra if self.strict and key not in gained])
        ordered = dict.fromkeys([*known, *stored] if top else [*stored, *known])
        return [key for key in ordered if key in gained or (key in known and key not in lost)]

    def check_keys(self, saved: Saved, missing: Sequence[Any], extra: Sequence[Any]) -> None:
        if missing or extra:
            sides = {"the state, but not in the checkpoint": missing, "the checkpoint, but not in the state": extra}
            told = [f"in {side}: {listed([saved.path_of(k) for k in found])}" for side, found in sides.items() if found]
            raise self.mismatch(f"{'; '.join(told)}. To leave keys out, use load(state, skip=[...])")

    def check_shard(self, like: torch.Tensor, saved: Saved) -> None:
        """The inner tensors of a composite one are not cut anew, so `like` must be the same part of the whole."""
        if "__shard__" not in saved.node and not isinstance(like, shards.dtensor_class()):
            return
        box, whole = shards.box_of(like, saved.path), tuple(like.shape)
        try:
            sizes = index.value(saved.child("__shape__").leaf())
            shard = index.value(saved.child("__shard__").leaf()) if "__shard__" in saved.node else {}
            stored = (shard.get("shape", sizes), shard.get("at", (0,) * len(whole)), sizes)
        except StateError:  # the ranks that saved have different ones
            stored = None
        if box and stored != (whole, box.offsets, box.sizes):
            raise self.mismatch(
                f"{saved.path} is a tensor subclass, which loads only if it is sharded as it was saved. "
                "To leave keys out, use load(state, skip=[...])"
            )

    def has_objects(self, path: str) -> bool:
        """Whether a module, an optimizer or the like was saved there or below. Only the script can make those."""
        return path in self._above_objects

    @functools.cached_property
    def _above_objects(self) -> set[str]:
        paths = [path.split(".") for path in self.notes.get("objects", {})]
        return {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}

    def mismatch(self, what: str) -> StateError:
        return StateError(f"cannot load {self.reader.name}: {what}. Nothing was changed")

    def difference(self, saved: Saved, shape: Sequence[int], dtype: torch.dtype) -> str:
        """Why the saved value does not fit into such a tensor, if it does not."""
        if saved.tag not in ("tensor", "ndarray"):
            return f"{saved.path} is a tensor in the state, but not in the checkpoint"
        item = self.reader.describe(saved.path)
        if item.shape != tuple(shape):
            return f"{saved.path} has shape {list(item.shape)} in the checkpoint, but {list(shape)} in the state"
        if (found := values.dtype_of(item.dtype)) != dtype and not self._is_cast(found, dtype):
            return f"{saved.path} is {item.dtype} in the checkpoint, but {values.dtype_name(dtype)} in the state"
        return ""

    def fill(self, tensor: torch.Tensor, saved: Saved) -> list[Any]:
        """In place. Returns the reads that it has added."""
        if difference := self.difference(saved, tensor.shape, tensor.dtype):
            raise self.mismatch(difference)
        box, target = shards.box_of(tensor, saved.path), shards.local(tensor).detach()
        reads = self.reader.reads(saved.path, box, target) if box and target.numel() else []
        self.reads += reads
        return reads

    def fill_boxes(self, boxes: shards.Boxes, dtype: torch.dtype, saved: Saved) -> None:
        if difference := self.difference(saved, boxes.shape, dtype):
            raise self.mismatch(difference)
        for box, target, _ in boxes.parts:
            self.reads += self.reader.reads(saved.path, box, target) if target.numel() else []

    def may_fill(self, tensor: torch.Tensor, saved: Saved) -> bool:
        """Whether a tensor that fits can be written to, and is this entry's alone or shared as it was at the save."""
        if not has_data(local := shards.local(tensor)):
            return local.layout == torch.strided
        if not (writable(local) and self.aliases.claim(tensor, saved.path, offer=False)):
            return False
        return not self.same_start or local is not tensor or self.aliases.is_as_saved(tensor, saved.path)

    def new(self, saved: Saved, like: Any = None, *, cast: bool = True) -> torch.Tensor:
        """A tensor that is going to have the saved value. It is placed and sharded as `like` is, or as it was."""
        item, described = self.reader.describe(saved.path), saved.node
        shape, dtype = item.shape, values.dtype_of(item.dtype)
        like = like if isinstance(like, torch.Tensor) else self.module_tensor(described.get("like"))
        if cast and like is not None and self._is_cast(dtype, like.dtype):
            dtype = like.dtype
        if isinstance(like, shards.dtensor_class()):
            tensor = _sharded_like(like, shape, dtype)
        else:
            device = self._device(described.get("device")) if like is None else like.device
            order = described.get("order") or (like.dim_order() if has_data(like) and like.shape == shape else None)
            if (view := self.aliases.view(saved.path, shape, dtype, device)) is None:
                view = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
            tensor = view
        self.fill(tensor, saved)
        if described.get("grad") and not self.on_cpu:
            return nn.Parameter(tensor) if described["grad"] == "parameter" else tensor.requires_grad_()
        return tensor

    def module_tensor(self, path: str | None) -> Any:
        return self._module_tensors.get(path) if path else None

    @functools.cached_property
    def _module_tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}": value
            for path, view in self.parameters.modules
            for name, value in zip(view.names, view.state.values(), strict=True)
            if isinstance(value, torch.Tensor)
        }

    def _is_cast(self, saved: torch.dtype, wanted: torch.dtype) -> bool:
        return self.casts and saved.is_floating_point and wanted.is_floating_point

    def _device(self, kind: str | None) -> torch.device:
        """This rank's own of that type, if it has one."""
        usable = kind and not self.on_cpu and torch.accelerator.is_available()
        current = torch.accelerator.current_accelerator() if usable else None
        return torch.device(current.type if current and current.type == kind else "cpu")


def _sharded_like(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if like.shape == shape and has_data(like):
        return torch.empty_like(like, dtype=dtype)
    from torch.distributed.tensor import empty

    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)


def listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_NAMED]) + (f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else "")
