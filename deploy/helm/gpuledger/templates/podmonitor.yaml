{{- if and .Values.monitoring.enabled .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "gpuledger.metadata" (list . .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuledger.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        # The rules and dashboards expect this job, and identify a node by `instance`.
        - {action: replace, targetLabel: job, replacement: gpuledger}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # This keeps a node's series the same when its pod is replaced.
        - {action: labeldrop, regex: pod}
{{- end }}
