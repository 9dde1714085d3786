"""The operations of `Tensor`: a table, the rules for their names, and their dispatch."""
