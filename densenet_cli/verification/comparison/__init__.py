"""The comparison driver, its criteria and their error bounds."""
