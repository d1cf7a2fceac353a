"""The `tenzr` command. Private."""
