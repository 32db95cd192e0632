"""The compute backends, and the protocols through which other packages use them."""
