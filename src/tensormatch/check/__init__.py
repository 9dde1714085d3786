"""Decides whether two operands match. Every check in the library takes this one route:

1. `assertions` has the public functions, which parse their `options`.
2. `comparison.Comparison` pairs the operands' leaves, and runs the one loop over the pairs.
3. `evaluation.TensorComparison.evaluate` judges one pair: its `attributes`, then its values under
   one of the `criteria`. It returns an `Outcome`.
4. If a report is wanted, `reporting` turns the outcomes into `entries` and has them explained.
"""
