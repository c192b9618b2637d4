"""How the layers use a mesh."""
