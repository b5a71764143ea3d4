"""Programs built on the server: the benchmark, batch files, the chat and watch clients, the fault drill."""
