{{- $ids := dict "runAsUser" 10127 "runAsGroup" (int .Values.socketGroup) }}
{{- $security := mergeOverwrite $ids (.Values.securityContext | default dict) }}
{{- include "gpuledger.checkRuntimeClass" . }}
{{- $nodeSelector := deepCopy (.Values.nodeSelector | default dict) }}
{{- with include "gpuledger.pauseLabel" . }}
{{- $_ := set $nodeSelector . "true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuledger.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuledger.selector" . | nindent 6 }}
  # A node has one daemon at a time. The new one reloads the leases, so no engine notices.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        {{- include "gpuledger.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- range $key := list "hostPID" "runtimeClassName" "priorityClassName" "imagePullSecrets" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with $nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext: {{- .Values.podSecurityContext | default dict | toYaml | nindent 8 }}
      automountServiceAccountToken: false
      # A Service named gpuledger would add GPULEDGER_* variables beside the daemon's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      initContainers:
        # The kubelet creates a hostPath owned by root, and fsGroup does not apply to it.
        - name: own-folders
          {{- include "gpuledger.container" . | nindent 10 }}
          command:
            - chown
            - "{{ int $security.runAsUser }}:{{ int $security.runAsGroup }}"
            - /run/gpuledger
            - /var/lib/gpuledger
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
      containers:
        - name: gpuledger
          {{- include "gpuledger.container" . | nindent 10 }}
          args:
            - serve
            - "--listen=[{{ .Values.listen.host }}]:{{ int .Values.listen.port }}"
            {{- with .Values.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            # NVML for every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.listen.port }}}
          securityContext: {{- toYaml $security | nindent 12 }}
          # Not /readyz: a restart cannot fix a driver, and one bad node would block a rollout.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
      volumes:
        - name: run
          hostPath: {path: {{ .Values.hostPaths.run | quote }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.hostPaths.state | quote }}, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
