image:
  # Required: where you pushed the image built from deploy/Dockerfile.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The runtime class that brings NVML into the pod. Use "" if the default runtime does that.
runtimeClassName: nvidia
# Without it, turns and admission work, but no process is named and every verdict is unknown.
hostPID: true

hostPaths:
  # The socket and the launcher, which engine pods mount. Not under /run, which a reboot empties.
  run: /var/lib/gpuledger/run
  # Leases and history.
  state: /var/lib/gpuledger/state

# The daemon's group, and so the socket's. Engine pods list it in supplementalGroups.
socketGroup: 10127

listen:
  # "::" on an IPv6 cluster.
  host: 0.0.0.0
  port: 10127

# More flags for `gpuledger serve`, such as [--reserve=1GiB, --turn-timeout=45m].
extraArgs: []

# No CPU limit: a throttled daemon misses readings, and a turn with a gap is never called clean.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

# GPU nodes, by the GPU Operator's label or Node Feature Discovery's.
# Labelling a node gpuledger-paused takes the daemon off it, as a driver upgrade needs.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
            - {key: gpuledger-paused, operator: DoesNotExist}
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
            - {key: gpuledger-paused, operator: DoesNotExist}
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
priorityClassName: ""
podAnnotations: {}
podLabels: {}

podSecurityContext:
  seccompProfile: {type: RuntimeDefault}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For clusters where the driver's libraries are mounted by hand.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

monitoring:
  # Needs the Prometheus Operator. The three parts below can then be turned off one by one.
  enabled: false
  podMonitor: true
  rules: true
  dashboards: true
  interval: 15s
  # Where your copy of this repository can be read, such as https://git.example/gpuledger/blob/main.
  # Alerts link to docs/runbook.md under it. Without it, runbook_url is that bare path.
  runbookBaseUrl: ""
  # The labels by which Prometheus selects PodMonitors and rules. For example:
  # {release: kube-prometheus-stack}.
  labels: {}
  # The labels by which Grafana's sidecar selects ConfigMaps.
  dashboardLabels: {grafana_dashboard: "1"}
