"""Model families behind common interfaces. Importing this package does not import torch.

- `protocol`: `Backbone`, which groups the four interfaces that sampling uses
- `denoiser`, `text_encoding`, `latents`, `recipe`: those interfaces
- `training_support`, `model_factory`: the interfaces for training, and for randomly initialised models
- `sd3`, `flux2`, `z_image`: their implementations
- `families`: the registry
- `text`: text embeddings, in one format for every family
- `model_resolver`, `limits`: resolving a model's name, and validating requests against its config
- `single_file`, `lora`, `weights`: single-file checkpoints and LoRA formats
- `speedups`: the range of fast mode's speedup
- `patching`: temporarily replacing attributes of a stock model
- `random_weights`: the real classes with random weights
"""
