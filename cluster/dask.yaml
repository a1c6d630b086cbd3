# Dask's configuration for a training cluster. node.sh points DASK_CONFIG at it; do so for your script too.
distributed:
  admin:
    tick: {interval: 500ms}
    system-monitor: {interval: 2s}
  worker:
    profile: {enabled: false}  # it samples every 10 ms, on the cores that train
    memory: {monitor-interval: 250ms}

# Only the client reads these. They are the defaults.
locograd:
  worker-wait: 120s
  locale-timeout: 60s
  spare-every: 30s
