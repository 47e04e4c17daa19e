"""The modules of a decoder layer. `block` puts them together."""
