# A stock vLLM Deployment, which the chart's policy wraps. See docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  selector:
    matchLabels: {app: chat}
  # The new pod needs the old one's memory, so the old one goes first.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 4800
  template:
    metadata:
      labels: {app: chat, gpuledger/wrap: "true"}
    spec:
      runtimeClassName: nvidia
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.30.0
          command: [/bin/sh, -c]
          args: [vllm serve Qwen/Qwen3-0.6B --gpu-memory-utilization=0.35 --max-model-len=8192]
          resources:
            limits: {nvidia.com/gpu: 1}  # one time-slicing replica of a card
          # Time in the queue counts: this allows for its own start and one ahead, 30 minutes each.
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
