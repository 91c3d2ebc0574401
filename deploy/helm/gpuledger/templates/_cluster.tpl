{{/* What an install finds out from the cluster. Under `helm template`, every lookup is empty. */}}

{{- define "gpuledger.checkRuntimeClass" -}}
{{- $name := .Values.runtimeClassName -}}
{{- if and .Values.inspectCluster $name -}}
{{- /* With no cluster there is no list at all, and not an empty one. */ -}}
{{- with lookup "node.k8s.io/v1" "RuntimeClass" "" "" -}}
{{- $names := list -}}
{{- range .items }}{{ $names = append $names .metadata.name }}{{ end -}}
{{- if not (has $name $names) -}}
{{- fail (printf "the cluster has no RuntimeClass %q, so no daemon could start: set runtimeClassName to one that it has (%s), or to \"\" if NVIDIA's runtime is the default. If the class comes later, set inspectCluster=false" $name (join ", " $names | default "it has none")) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/*
`auto` takes a label only if it is on all the operator's nodes, and on every node that has a daemon
now, so that none loses its daemon.
*/}}
{{- define "gpuledger.pauseLabel" -}}
{{- if ne (toString .Values.pauseLabel) "auto" -}}
{{- .Values.pauseLabel | default "" -}}
{{- else if .Values.inspectCluster -}}
{{- $running := dict -}}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items -}}
{{- if eq (dig "metadata" "labels" "app.kubernetes.io/name" "" .) "gpuledger" -}}
{{- $_ := set $running (dig "spec" "nodeName" "" .) true -}}
{{- end -}}
{{- end -}}
{{- $nodes := list -}}
{{- range (lookup "v1" "Node" "" "").items -}}
{{- $labels := .metadata.labels | default dict -}}
{{- if or (eq (get $labels "nvidia.com/gpu.present") "true") (hasKey $running .metadata.name) -}}
{{- $nodes = append $nodes $labels -}}
{{- end -}}
{{- end -}}
{{- $usable := list "nvidia.com/gpu.deploy.client" "nvidia.com/gpu.deploy.dcgm-exporter" -}}
{{- range $labels := $nodes -}}
{{- range $label := $usable -}}
{{- if not (regexMatch "^(true|paused-.*)$" (get $labels $label)) -}}
{{- $usable = without $usable $label -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and $nodes $usable }}{{ first $usable }}{{ end -}}
{{- end -}}
{{- end }}
