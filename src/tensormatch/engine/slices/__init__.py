"""Judges errors against what rounding explains, slice by slice.

A scan with a `Slicing` adds up a few `sums` for each index of each axis. An `Allowance` is made
from the sums of results that are known to be right, and gives the margin of any other result.
"""
