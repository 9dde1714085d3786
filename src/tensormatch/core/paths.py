"""Paths name the tensors in a container or file: keys joined with dots."""


def joined(path: str, key: object) -> str:
    """A lone tensor's key is empty, and adds nothing to the path."""
    return f"{path}.{key}" if path and key != "" else path or str(key)
