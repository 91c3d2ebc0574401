{{- define "gpuledger.name" -}}
{{- contains "gpuledger" .Release.Name | ternary .Release.Name (printf "%s-gpuledger" .Release.Name) -}}
{{- end }}

{{- define "gpuledger.selector" -}}
app.kubernetes.io/name: gpuledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and more labels. */}}
{{- define "gpuledger.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "gpuledger.clusterMetadata" . }}
{{- end }}

{{/* The same, for an object that has no namespace. */}}
{{- define "gpuledger.clusterMetadata" -}}
{{- $ := first . -}}
name: {{ include "gpuledger.name" $ }}
labels:
  {{- include "gpuledger.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  {{- with last . }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The settings that both of the pod's containers share. */}}
{{- define "gpuledger.container" -}}
{{- $repository := required "set image.repository to where you pushed the image built from deploy/Dockerfile" .Values.image.repository -}}
image: "{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: run, mountPath: /run/gpuledger}
  - {name: state, mountPath: /var/lib/gpuledger}
  - {name: tmp, mountPath: /tmp}
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
