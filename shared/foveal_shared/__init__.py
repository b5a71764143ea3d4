"""The types and helpers that the frontend and the engine share. Internal, and free of torch."""
