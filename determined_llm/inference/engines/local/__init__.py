"""The engine that generates in this process, with transformers' own model classes.

A row is one sequence in the batch. A row is *prefilling* in the forward pass that computes its
prompt, and *decoding* in each later pass, which gives it one more token. One pass can hold both
kinds of row.

- `scheduler` is the engine: it decides which rows run in each pass. `rows` holds their state.
- `prompts` renders a request's prompt, and checks that the model can take it.
- `decoders` computes each row's next logits. `probe` tests the decoders against the model's plain
  forward pass, and picks the fastest correct one. `abilities` runs its later tests.
- `kv_cache` stores keys and values, and `passes` attends over them. `cpu` and `cuda` subclass both
  for their kind of device. `recurrent` stores the state of recurrent and convolution layers.
- `pictures` shows the model the pictures of the rows that prefill.
- `graphs` replays passes on a GPU. `triton_kernels` holds our own kernels for one, and
  `fused_layers` puts fused kernels in place of a model's small layers.
- `holds` keeps finished replies in the cache for later turns.
- `results` gives each row what a pass found: `sampling` chooses tokens from logits, and `choices`
  scores a fixed list of answers instead.
- `upstream` wraps the private names of torch that this package uses.
"""
