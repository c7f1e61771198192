"""What a whole run is likely to cost: from a sample of it, or from the flow's earlier runs."""
