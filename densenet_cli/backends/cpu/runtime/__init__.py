"""Plans, memory, BLAS control and tuning constants."""
