"""One dense block: the exact, int8, direct and Winograd paths, and the choice among them."""
