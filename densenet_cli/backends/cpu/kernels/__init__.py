"""Matrix products, convolutions and pools, as steps of a plan."""
