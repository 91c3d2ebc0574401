# An engine that the scheduler places by GPU memory, and that takes its size from that allocation.
# It needs NVIDIA's DRA driver, and the chart with its policy. See docs/kubernetes.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: chat
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests: {memory: 12Gi}  # the only place that states the size
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  selector:
    matchLabels: {app: chat}
  progressDeadlineSeconds: 4800
  template:
    metadata:
      labels: {app: chat, gpuledger/wrap: "true"}
      annotations: {gpuledger/options: --memory=resource-claim}
    spec:
      serviceAccountName: gpuledger-engine
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: chat}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.30.0
          command: [vllm, serve]
          args: [Qwen/Qwen3-0.6B, --max-model-len=8192]
          resources:
            claims: [{name: gpu}]
          # Time in the queue counts: this allows for its own start and one ahead, 30 minutes each.
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
# These three are needed once in each namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuledger-engine
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuledger-engine
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}  # to learn the name of its claim
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuledger-engine
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuledger-engine}
subjects:
  - {kind: ServiceAccount, name: gpuledger-engine}
