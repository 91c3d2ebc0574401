image:
  # Required: where you pushed the image built from deploy/Dockerfile.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The runtime class that brings NVML into the pod. Use "" if the default runtime does that.
runtimeClassName: nvidia
# Whether an install reads the cluster's runtime classes and nodes, and its namespace's pods. It then
# stops if the runtime class is missing, and finds pauseLabel. Turn it off if you may not read those,
# or if they come later.
inspectCluster: true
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

# The node label by which the GPU Operator pauses the daemon, for a driver upgrade or a MIG change.
# It goes into the nodeSelector, which is where the operator looks for pods to wait for. `auto` takes
# nvidia.com/gpu.deploy.client (operator 26.7), or else nvidia.com/gpu.deploy.dcgm-exporter, if the
# operator's nodes have it. Use "" for none.
pauseLabel: auto

# GPU nodes, by the GPU Operator's label or Node Feature Discovery's, unless they are paused.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
            - &by-hand {key: gpuledger-paused, operator: DoesNotExist}
            # These two take the daemon off a node even where pauseLabel could not be found.
            - &by-operator
              key: nvidia.com/gpu.deploy.client
              operator: NotIn
              values: &paused [paused-for-driver-upgrade, paused-for-mig-change]
            - &by-older-operator
              {key: nvidia.com/gpu.deploy.dcgm-exporter, operator: NotIn, values: *paused}
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
            - *by-hand
            - *by-operator
            - *by-older-operator
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
            - *by-hand
            - *by-operator
            - *by-older-operator
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
            - *by-hand
            - *by-operator
            - *by-older-operator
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

policy:
  # Put the wrapper in front of every pod that is labelled gpuledger/wrap: "true".
  # Needs Kubernetes 1.36, or 1.34 with MutatingAdmissionPolicy turned on.
  enabled: false
  # The Pod Security level that the cluster enforces in a namespace with no label, such as baseline on
  # Talos. The policy cannot read it, and leaves pods alone where their hostPath would be refused.
  defaultPodSecurity: privileged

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
