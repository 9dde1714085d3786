"""The readers of the formats in which JAX's libraries save: Orbax, Zarr and Flax's msgpack."""
