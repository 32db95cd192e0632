"""One record becomes a table, JSON, CSV or a picture."""
