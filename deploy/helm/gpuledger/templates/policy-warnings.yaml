{{- if (.Values.policy).enabled }}
# Says why a labelled pod is not wrapped. It refuses nothing. It reads workloads too, because the
# warning for a pod goes to the controller that creates it, and not to a person.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuledger.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - apiGroups: [apps, batch]
        apiVersions: [v1]
        resources: [deployments, statefulsets, daemonsets, jobs, cronjobs]
        operations: [CREATE, UPDATE]
  {{- $pod := "object.spec.?jobTemplate.orValue(object).spec.?template.orValue(object)" }}
  matchConditions:
    - name: labelled
      expression: >-
        [object, {{ $pod }}]
          .exists(part, part.?metadata.?labels[?'gpuledger/wrap'].orValue('') == 'true')
  variables:
    - name: pod
      expression: {{ $pod }}
    {{- include "gpuledger.policyVariables" . | nindent 4 }}
  validations:
    - expression: variables.pod.?metadata.?labels[?'gpuledger/wrap'].hasValue()
      message: "gpuledger leaves this pod unwrapped: put the label gpuledger/wrap in the pod template"
    - expression: variables.isWrapped || variables.obstacle == ''
      messageExpression: "'gpuledger leaves this pod unwrapped: ' + variables.obstacle"
    - expression: >-
        variables.annotations.all(key,
          !key.startsWith('gpuledger/') || key in ['gpuledger/options', 'gpuledger/container'])
      message: >-
        gpuledger reads only the annotations gpuledger/options and gpuledger/container: correct the other
    - expression: >-
        variables.obstacle != '' && !variables.isWrapped
          || variables.candidates.all(c, has(c.startupProbe)
            ? c.startupProbe.?initialDelaySeconds.orValue(0)
              + c.startupProbe.periodSeconds * c.startupProbe.failureThreshold >= 300
            : !variables.isWrapped || !has(c.livenessProbe))
      message: >-
        a probe can kill it while it waits for its turn: give it a startupProbe of well over 5 minutes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuledger.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  policyName: {{ include "gpuledger.name" . }}
  validationActions: [Warn, Audit]
{{- end }}
