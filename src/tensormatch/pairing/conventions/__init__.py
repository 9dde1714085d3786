"""What a format's converter is known to do to a model, and the settings that models state.

A convention consults only names, graphs, shapes and settings, never values. So each weight is
compared in exactly one way, and a converter that swapped or transposed one is still caught.
"""
