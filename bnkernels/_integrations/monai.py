"""The tensors that MONAI's loaders yield."""

from .._foreign import is_named


def is_meta_tensor(cls: type) -> bool:
    return is_named(cls, "monai", "MetaTensor")
