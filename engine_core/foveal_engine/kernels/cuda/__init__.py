"""What only a GPU needs. `programs` alone imports Triton, and is itself imported at its first use."""
