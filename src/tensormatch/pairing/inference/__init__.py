"""Infers a map from values, in four steps.

1. `search.solving` finds the strided copies of expected's tensors that make up each of actual's.
2. `drafting.folding` joins the copies that differ by a constant step, as those of ranks do.
3. `drafting.writing` turns the copies of one tensor into a rule with a pattern of einops.
4. `drafting.generalizing` joins the rules of all layers, and `suspects` marks likely faults.

All of this only proposes: it reads samples and fingerprints. A full comparison then judges the map.
"""
