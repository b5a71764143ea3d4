"""Programs built on the server: the benchmark, batch files, the chat client and the fault drill."""
