"""Maps: rules that build one checkpoint's tensors from another's, as lazy views."""
