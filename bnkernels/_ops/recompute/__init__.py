"""`recompute()`: saved-tensor hooks that keep our layers' outputs from being saved.

1. `block.py` puts a `Packer` in place, as autograd's pack hook.
2. Each of our forwards offers its output to it. It makes an `Output`, which can rebuild that from
   the layer's input, and a `Watch`, which sees whether anything writes to it.
3. When a later operation saves the output, or a view of it, autograd gets a small `SavedOutput` in
   its place. That holds only the layer's input, which the layer's own node keeps anyway.
4. When a later layer finds that nothing else uses the output's memory, or the block is left, the
   `Watch` ends, and the memory is freed.
5. In the backward, the `SavedOutput` asks the `Output` to rebuild it.

`saved.py` has what autograd holds for every other tensor, and `writes.py` how a write is seen.
"""
