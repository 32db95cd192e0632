"""Data sets, image decoding, preprocessing and sampling."""
