"""Layout attention inside a transformer block. Nothing here depends on a model family.

- `streams`: the adapter's keys and values for each block (equations 3 to 5)
- `sparse`: exact masked attention with no sequence-by-sequence mask
- `processor`: the base attention processor (equation 6), and the wrapper for users' own processors
- `installation`: installing the processors and block hooks on a transformer
"""
