"""The axis names that XLA cannot take."""

from jaxlib.version import __version_info__

PLAIN_AXIS_NAMES = "Use ASCII letters; a logical name in [axes] can be anything."


def is_portable_axis_name(name: str) -> bool:
    """XLA passes meshes through escaped strings, and each version trips over some escapes."""
    return name.isascii() and not set(name) & set("\\'")


def compiles_axis_name(name: str) -> bool:
    if __version_info__ < (0, 12):
        return name.isascii() and "\\" not in name  # these end the process
    return "'" not in name
