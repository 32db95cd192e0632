"""Find the cause of a mismatch in a layer's output. docs/diagnosis.md describes the method."""
