"""Run requests on engine processes of this machine, over ZMQ."""
