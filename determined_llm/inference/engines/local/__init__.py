"""The engine that generates in this process, with transformers' own model classes.

A row is one sequence in the batch. It is *starting* in the pass that computes its prompt, and
*answering* in the later passes, each of which gives it one token.

- `scheduler` is the engine: it decides which rows run in each pass. `rows` holds their state.
- `prompts` renders a request's prompt, and checks that the model can take it.
- `decoders` gives each row's next logits, and `probe` finds the fastest decoder that is right.
- `kv_cache` keeps keys and values, and `passes` attends over them. `cpu` and `cuda` complete both
  for their kind of device. `recurrent` keeps the state of layers that have no keys and values.
- `sampling` chooses tokens from logits, and `choices` scores a fixed list of answers instead.
- `upstream` holds the private name of torch's that is used here.
"""
