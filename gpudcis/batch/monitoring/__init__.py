"""Log events, the heartbeat file and Prometheus metrics."""
