# Two engines and their own daemon in one pod, with no hostPID and no hostPath. It orders only this
# pod's starts: do not use it on a node that runs the chart. Needs Kubernetes 1.29.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engines
spec:
  replicas: 1
  selector:
    matchLabels: {app: engines}
  # Two such pods would be two ledgers for one card, so the old one must be gone first.
  strategy: {type: Recreate}
  progressDeadlineSeconds: 4800
  template:
    metadata:
      labels: {app: engines}
    spec:
      runtimeClassName: nvidia
      # So that the daemon sees an engine end at once, and not when its lease expires.
      shareProcessNamespace: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        supplementalGroups: [10127]  # the socket's group
      initContainers:
        - name: gpuledger
          image: registry.example/gpuledger:0.2.0  # yours, built from deploy/Dockerfile
          restartPolicy: Always
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: ledger, containerPort: 10127}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The engines start once this passes. The launcher exists by then.
          startupProbe:
            httpGet: {path: /healthz, port: ledger}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: ledger}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: /run/gpuledger}
            - {name: state, mountPath: /var/lib/gpuledger}
      containers:
        - &engine
          name: chat
          image: vllm/vllm-openai:v0.30.0
          command: [python3, /run/gpuledger/gpuledger.pyz, run, --keep-room=5m]
          args: [--name=chat, --, vllm, serve, Qwen/Qwen3-0.6B,
                 --gpu-memory-utilization=0.35, --max-model-len=8192, --port=8000]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          resources:
            limits: {nvidia.com/gpu: 1}  # one time-slicing replica of a card
          # Time in the queue counts: this allows for both starts, 30 minutes each.
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: /run/gpuledger, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
        - <<: *engine
          name: coder
          args: [--name=coder, --, vllm, serve, Qwen/Qwen2.5-Coder-0.5B-Instruct,
                 --gpu-memory-utilization=0.25, --max-model-len=8192, --port=8001]
          startupProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8001}, timeoutSeconds: 5}
      volumes:
        - {name: run, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
