"""The state of recurrent and convolution layers, kept for each row.

Such a layer runs as its family wrote it: once for all answering rows, as a batch, and once for each
starting row. What it takes for transformers' cache is our `_Memory`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.inference.engines.local.kv_cache import Context, Pass, upload

_Key = tuple[str, int]
_Forward = Callable[..., Tensor]


class _Memory:
    """One layer's states for a batch. The methods are those that the layers call on a cache."""

    def __init__(self, states: dict[_Key, Tensor]) -> None:
        self.states = states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is None:
            inputs = F.pad(inputs, (max(conv_kernel_size - inputs.shape[-1], 0), 0))
        else:
            inputs = torch.cat([earlier, inputs], -1)
        self.states["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Rows know their own lengths."""


class States:
    """Each row has a slot in them. Slot 0 is for the idle rows that fill a graph's batch."""

    def __init__(self, mixers: Sequence[torch.nn.Module]) -> None:
        self._pools: dict[torch.nn.Module, dict[_Key, Tensor]] = {mixer: {} for mixer in mixers}
        self._taken = bytearray([1])
        self.capacity = 0

    def make_room(self, row: Context) -> None:
        if self._pools:
            row.slot = (self._taken + b"\0").index(0)
            self._taken[row.slot : row.slot + 1] = [1]
            self.capacity = max(self.capacity, 1 + (1 << (row.slot - 1).bit_length()))

    def release(self, row: Context) -> None:
        self._taken[row.slot] = not row.slot

    def row_bytes(self) -> int:
        return sum(pool[0].nbytes for pools in self._pools.values() for pool in pools.values())

    @contextlib.contextmanager
    def serving(self, current: Pass, slots: Tensor, starting: Sequence[Context]) -> Iterator[None]:
        """For one pass. `slots` are those of the answering rows."""
        own = {mixer: vars(mixer).get("forward") for mixer in self._pools}
        for mixer in own:
            mixer.forward = functools.partial(
                self._mix, mixer, mixer.forward, current, slots, starting
            )
        try:
            yield
        finally:
            for mixer, forward in own.items():
                del mixer.forward
                vars(mixer).update({"forward": forward} if forward else {})

    def _mix(
        self,
        mixer: torch.nn.Module,
        forward: _Forward,
        current: Pass,
        slots: Tensor,
        starting: Sequence[Context],
        /,
        hidden_states: Tensor,
        **_: object,
    ) -> Tensor:
        pools, outputs = self._pools[mixer], []
        if current.answering:
            memory = _Memory({key: pool[slots] for key, pool in pools.items()})
            outputs.append(forward(hidden_states[0, : current.answering, None], cache=memory)[:, 0])
            for key, pool in pools.items():
                pool[slots] = memory.states[key].to(pool.dtype)
        memories = {row: _Memory({}) for row in current.prompts}
        for row, mine in current.prompts.items():
            hidden = hidden_states[:, mine]
            outputs.append(forward(hidden[:, : row.trunk], cache=memories[row])[0])
            if row.tree and row.tree.tokens:
                branches = hidden[0, row.trunk :]
                outputs.append(_mix_tree(forward, branches, row.tree.paths, memories[row]))
        for row in starting:
            for key, state in memories[row.twin or row].states.items():
                self._pool(pools, key, state)[row.slot] = state[0]
        return torch.cat(outputs)[None]

    def _pool(self, pools: dict[_Key, Tensor], key: _Key, like: Tensor) -> Tensor:
        if len(old := pools.get(key, like[:0])) < self.capacity:
            pools[key] = like.new_zeros(self.capacity, *like.shape[1:])
            pools[key][: len(old)] = old
        return pools[key]


def _mix_tree(forward: _Forward, hidden: Tensor, paths: np.ndarray, trunk: _Memory) -> Tensor:
    """Each path goes on from the trunk's state. Padding follows its tokens, and changes none."""
    paths = paths[:, 1:] - 1
    states = {k: state.repeat_interleave(len(paths), 0) for k, state in trunk.states.items()}
    output = forward(hidden[upload(paths.clip(0), hidden.device)], cache=_Memory(states))
    nodes, found_at = np.unique(paths, return_index=True)
    return output.flatten(0, 1)[upload(found_at[nodes >= 0], hidden.device)]
