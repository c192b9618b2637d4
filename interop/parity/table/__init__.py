"""The parity table that `python -m interop` prints."""
