# A stock vLLM image on a shared GPU, beside the chart's daemon. See docs/kubernetes.md.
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
  # The start-up probe's hour, and time to pull the image.
  progressDeadlineSeconds: 4800
  template:
    metadata:
      labels: {app: chat}
    spec:
      runtimeClassName: nvidia
      # A Service named gpuledger or vllm would add variables with those programs' prefixes.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        supplementalGroups: [10127]  # the chart's socketGroup
      initContainers:
        # On a new node this pod may come up before the daemon has ever published its launcher.
        - name: launcher
          image: vllm/vllm-openai:v0.30.0
          command:
            - sh
            - -c
            - |
              for second in `seq 300`; do
                test -e /run/gpuledger/gpuledger.pyz && exit
                sleep 1
              done
              echo "gpuledger's daemon has never run on this node: see its DaemonSet" >&2
              exit 1
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: gpuledger, mountPath: /run/gpuledger, readOnly: true}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.30.0
          command:
            - python3
            - /run/gpuledger/gpuledger.pyz
            - run
            - --name=$(POD_NAMESPACE)/chat
            - --wait=2m  # for room, while the pod that it replaces terminates
            - --connect-timeout=2m  # for the daemon's pod, after a reboot
            - --keep-room=5m  # for the pod that replaces it, or for itself after a crash
            - --
          args: [vllm, serve, Qwen/Qwen3-0.6B, --gpu-memory-utilization=0.35, --max-model-len=8192]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}  # one time-slicing replica of a card
          # Time in the queue counts: this allows for its own start and one ahead, 30 minutes each.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: gpuledger, mountPath: /run/gpuledger, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: gpuledger  # the chart's hostPaths.run: the folder, never the socket
          hostPath: {path: /var/lib/gpuledger/run, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
