"""Finds, builds, loads and describes models.

`names` turns what a user wrote into a folder or a Hub name, and `location` pins that to the very
files to read. `loading` holds `ModelSpec`, through which all other packages get a model, its
tokenizer and its renderer. `adapters` and its helpers add LoRA. `originals`, `bases` and `lineage`
know what a model was trained from and on, and `dependents` what needs a checkpoint. `card`, the
three `gguf` modules, `modelfile` and `publishing` complete an export. `traits` says how a family
differs from a plain decoder, and `overflow` whether a model fits in float16.
"""
