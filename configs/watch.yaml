# The container's settings; mount your own over /etc/gpudcis.yaml. docs/operating.md explains each.
batch:
  poll_s: 3
  settle_s: 5
  stall_s: 120
  attempts: 3
  time_limit_s: 900
  min_free_mb: 100
  # metrics_port: 9464
  metrics_address: 0.0.0.0  # Inside the container; reachable only once the port is set and published.
