"""A call of a PyTorch module as a `Run`. This module is imported only for one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.attention
from torch.utils._python_dispatch import TorchDispatchMode  # PyTorch documents it under this name
from torch.utils.weak import WeakIdKeyDictionary

from treekit._core import libraries
from treekit._core.errors import tree_error
from treekit._core.nodes.walker import traverse
from treekit._debug.runs.replay import Memory, bytes_in
from treekit._debug.runs.values import Norm, Output, Run, Value, as_float, derive

_KEEP_ELEMENTS = frozenset(
    """view unsafe_view reshape t transpose permute squeeze unsqueeze expand clone detach alias flip
    lift_fresh""".split()
)
_MOVES = _KEEP_ELEMENTS | frozenset(
    """slice select split unsafe_split split_with_sizes unbind cat stack embedding index gather
    index_select repeat constant_pad_nd to_copy copy as_strided""".split()
)


def run_torch(function: Callable[..., Any], args: Any, kwargs: Any) -> Run:
    recorder = _Recorder()
    args, kwargs = jax.tree.map(recorder.argument, (args, kwargs))
    with _unfused(), recorder.watch_modules(), torch.no_grad(), recorder:
        result = function(*args, **kwargs)
    for node in traverse(result, allow_cycles=True):
        if isinstance(tensor := node.value, torch.Tensor):
            array = libraries.tensor_to_numpy(tensor).copy()
            recorder.run.outputs.append(Output(node.path, array, recorder.value_of(tensor)))
    return recorder.run


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Attention and recurrent layers show their inner values, and all is as it was afterwards."""
    backends: Any = torch.backends
    had_fast_path = backends.mha.get_fastpath_enabled()
    saved = backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        attention = torch.nn.attention
        with attention.sdpa_kernel(attention.SDPBackend.MATH), torch.random.fork_rng([]):
            yield
    finally:
        backends.mha.set_fastpath_enabled(had_fast_path)
        backends.mkldnn.enabled, backends.cudnn.enabled = saved


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.run, self._memory = Run(), Memory()
        self._values = WeakIdKeyDictionary()
        self._writes: dict[int, list[Value]] = {}  # what was written in place, by storage
        self._names: dict[int, str] = {}
        self._modules = [""]

    def argument(self, leaf: Any) -> Any:
        """A tensor of its own, since a module may write to what it is given."""
        if isinstance(leaf, np.ndarray | jax.Array):
            leaf = torch.from_numpy(np.array(leaf))
        elif isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().clone()
        else:
            return leaf
        self.value_of(leaf).is_active = True
        return leaf

    @contextlib.contextmanager
    def watch_modules(self) -> Iterator[None]:
        """Label values by their module, and put back the statistics that training would update."""
        statistics: dict[int, tuple[Any, Any]] = {}

        def enter(module: Any, _: Any) -> None:
            if id(module) not in self._names:
                parts = module.named_modules(prefix=self._modules[-1])
                self._names = {id(part): name for name, part in parts} | self._names
            self._modules.append(self._names[id(module)])
            for buffer in module.buffers(recurse=False) if module.training else ():
                statistics.setdefault(id(buffer), (buffer, buffer.clone()))

        def leave(*_: Any) -> None:
            self._modules.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
        ):
            try:
                yield
            finally:
                for buffer, before in statistics.values():
                    buffer.copy_(before)

    def value_of(self, tensor: Any) -> Value:
        if tensor not in self._values:
            value = Value("weight", is_given=True)
            if (array := _floats(tensor)) is not None:
                value.hold(array)
            self._values[tensor] = value, 0
        value, seen = self._values[tensor]
        writes = self._writes.get(_storage(tensor), [])
        if len(writes) > seen:  # another view of its memory was written to, which may overlap
            array, fresh = _floats(tensor), Value("view")
            if array is not None:
                fresh.hold(array)
            if array is None or fresh.magnitude != value.root.magnitude:
                value = self._add("view", [value, *writes[seen:]], tensor, is_move=True)
            self._values[tensor] = value, len(writes)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        full_name = func.__name__.partition(".")[0]
        name = full_name.strip("_")
        if name in ("bernoulli", "native_dropout"):
            cause = (
                f"{self._modules[-1] or 'the module'} applies dropout, which no port can repeat."
            )
            raise tree_error(None, cause, "Call .eval() on the model first.")
        inputs = [self.value_of(tensor) for tensor in _tensors((args, kwargs))]
        numbers = [each for each in args if isinstance(each, float)]
        inputs += [Value("constant", size=1, is_given=True, number=each) for each in numbers]
        if name == "gelu":
            is_tanh = (kwargs or {}).get("approximate") == "tanh"
            inputs.append(Value("tanh" if is_tanh else "erf", is_given=True))
        results = func(*args, **(kwargs or {}))
        tensors = _tensors(results)
        for tensor in tensors:
            value = self._add(name, inputs, tensor, name in _MOVES)
            writes = self._writes.get(_storage(tensor), [])
            if (full_name.endswith("_") and name not in _KEEP_ELEMENTS) or "out" in (kwargs or ()):
                writes = self._writes[_storage(tensor)] = [*writes, value]
            elif not func.is_view and name not in ("unsafe_view", "unsafe_split"):
                writes = self._writes.pop(_storage(tensor), [])[:0]  # memory that is used again
            self._values[tensor] = value, len(writes)
        if "_norm" in name and numbers and len(tensors) > 1:
            self._note_fused_norm(args, tensors, numbers[-1])
        return results

    def _add(self, name: str, inputs: list[Value], tensor: Any, is_move: bool) -> Value:
        value = derive(name, inputs, is_move, module=self._modules[-1])
        if name in _KEEP_ELEMENTS:
            value.copy(inputs[0])
        elif not name.startswith(("empty", "new_empty")) and (array := _floats(tensor)) is not None:
            self._memory.keep(0 if value.is_given else 2 * bytes_in(array))
            value.hold(array if value.is_given else array.copy())  # it may be written to in place
            self.run.note_dtype(value, array.dtype)
        self.run.add(value)
        return value

    def _note_fused_norm(self, args: Any, results: list[Any], epsilon: float) -> None:
        """Its last result is the inverse root, or else its last tensor is a running variance."""
        last = results[-1] if results[-1].numel() else _tensors(args)[-1]
        array = as_float(libraries.tensor_to_numpy(last))
        radicand = array**-2 if results[-1].numel() else array + epsilon
        self.run.norms.append(Norm(np.sort(radicand, None), epsilon, self.value_of(results[0])))


def _floats(tensor: Any) -> Any:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    if not is_inexact or libraries.tensor_obstacle(tensor):
        return None
    return libraries.tensor_to_numpy(tensor)


def _storage(tensor: Any) -> int:
    return 0 if libraries.tensor_obstacle(tensor) else int(tensor.untyped_storage().data_ptr())
