"""Keeps the state of recurrent and convolution layers, called *mixers* here, for each row.

A row is one sequence in the batch. A forward pass concatenates the tokens of all rows, but a mixer
must see each row separately. So the mixer's original `forward` is called once for all decoding rows
as a batch, and once for each prefilling row. It gets a `_MixerCache` in place of transformers'
cache.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from determined_llm.inference.engines.local.kv_cache import Context, upload
from determined_llm.inference.engines.local.passes import Pass
from determined_llm.models.forwards import replacing_forwards

_StateName = tuple[str, int]
"""The kind of a mixer's state, "conv" or "recurrent", and its index among those of that kind."""
_MixerForward = Callable[..., Tensor]


class _MixerCache:
    """One mixer's states for a batch. The methods are those that mixers call on their cache."""

    def __init__(self, states: dict[_StateName, Tensor]) -> None:
        self.states = states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Prepend the stored inputs to `inputs`, and store the last `conv_kernel_size` of them.

        If nothing is stored yet, `inputs` is left-padded with zeros to at least the kernel size.
        """
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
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
        """Do nothing, since the rows know their own lengths."""


class RecurrentStates:
    """Holds the mixers' states in *pools*, tensors whose first index is a row's `slot`.

    Slot 0 is never allocated. The padding rows that fill up a CUDA graph's batch write there.
    """

    def __init__(self, mixers: Sequence[torch.nn.Module]) -> None:
        self._pools: dict[torch.nn.Module, dict[_StateName, Tensor]] = {m: {} for m in mixers}
        self._taken = bytearray([1])  # A byte for each slot, which is 0 if the slot is free.
        self.capacity = 0
        """The number of slots that each pool has, or will have in the coming pass."""

    def make_room(self, row: Context) -> None:
        """Give a new row the lowest free slot, if the model has mixers and the row has no slot."""
        if not self._pools or row.slot:
            return
        if 0 not in self._taken:
            self._taken.append(0)
        row.slot = self._taken.index(0)
        self._taken[row.slot] = 1
        next_power_of_two = 1 << (row.slot - 1).bit_length()
        self.capacity = max(self.capacity, 1 + next_power_of_two)

    def release(self, row: Context) -> None:
        """Free the row's slot, if it has one."""
        if row.slot:
            self._taken[row.slot] = 0

    def row_bytes(self) -> int:
        """Return the size of one row's states. It is known only after a pass."""
        return sum(pool[0].nbytes for pools in self._pools.values() for pool in pools.values())

    def serving(
        self, current: Pass, slots: Tensor, prefilling: Sequence[Context]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that patches each mixer's `forward` for the pass `current`.

        The patched `forward` runs each row on that row's own state, and stores the new state.
        `slots` holds the slot of each decoding row, and `prefilling` holds the rows that prefill.
        """
        forwards = {
            mixer: functools.partial(self._mix, mixer, mixer.forward, current, slots, prefilling)
            for mixer in self._pools
        }
        return replacing_forwards(forwards)

    def _mix(
        self,
        mixer: torch.nn.Module,
        forward: _MixerForward,
        current: Pass,
        slots: Tensor,
        prefilling: Sequence[Context],
        /,
        hidden_states: Tensor,
        **_: object,
    ) -> Tensor:
        """Stand in for a mixer's `forward`, on hidden states of shape (1, tokens, width)."""
        pools = self._pools[mixer]
        outputs = []
        if current.num_decoding:
            cache = _MixerCache({name: pool[slots] for name, pool in pools.items()})
            as_batch = hidden_states[0, : current.num_decoding, None]
            outputs.append(forward(as_batch, cache=cache)[:, 0])
            for name, pool in pools.items():
                pool[slots] = cache.states[name].to(pool.dtype)

        caches = {row: _MixerCache({}) for row in current.prompts}
        for row, span in current.prompts.items():
            if row.cached:  # It goes on from an earlier turn, whose state is in its slot.
                states = {name: pool[row.slot, None].clone() for name, pool in pools.items()}
                caches[row] = _MixerCache(states)
            hidden = hidden_states[:, span]
            outputs.append(forward(hidden[:, : row.trunk], cache=caches[row])[0])
            if row.tree and row.tree.tokens:
                tree_hidden = hidden[0, row.trunk :]
                outputs.append(_mix_tree(forward, tree_hidden, row.tree.branches, caches[row]))
        for row in prefilling:
            for name, state in caches[row.twin or row].states.items():
                self._grown_pool(pools, name, state)[row.slot] = state[0]
        return torch.cat(outputs)[None]

    def _grown_pool(
        self, pools: dict[_StateName, Tensor], name: _StateName, like: Tensor
    ) -> Tensor:
        """Return the named pool, after making it or growing it to `capacity` if need be."""
        old = pools.get(name, like[:0])
        if len(old) < self.capacity:
            pools[name] = like.new_zeros(self.capacity, *like.shape[1:])
            pools[name][: len(old)] = old
        return pools[name]


def _mix_tree(
    forward: _MixerForward, hidden: Tensor, branches: np.ndarray, trunk: _MixerCache
) -> Tensor:
    """Run a mixer on a tree (a trie of answers to score), with one batch entry for each branch.

    Every branch continues from `trunk`, the mixer's state after the prompt. `hidden` and the result
    have the shape (tree tokens, width). Branches are padded on the right, so the padding does not
    affect their outputs.
    """
    # Node 0 is the prompt's last token, so node n is `hidden[n - 1]`. Padding is negative.
    indices = branches[:, 1:] - 1
    states = {
        name: state.repeat_interleave(len(indices), 0) for name, state in trunk.states.items()
    }
    output = forward(hidden[upload(indices.clip(0), hidden.device)], cache=_MixerCache(states))
    # A node on several branches has the same output on each, and the first is taken.
    unique_indices, first_found = np.unique(indices, return_index=True)
    return output.flatten(0, 1)[upload(first_found[unique_indices >= 0], hidden.device)]
