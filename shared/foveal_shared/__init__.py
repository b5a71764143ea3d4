"""The vocabulary between the frontend and the engine core. Internal, and free of torch."""
