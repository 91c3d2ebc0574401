{{- if (.Values.policy).enabled }}
{{- $version := semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- $group := int .Values.socketGroup }}
{{- $folder := quote .Values.hostPaths.run }}
# Puts the wrapper in front of a labelled pod's command.
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata: {{- include "gpuledger.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  # A fault in this policy must not keep a pod from running.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    objectSelector:
      matchLabels: {gpuledger/wrap: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    - name: pod
      expression: dyn(object)
    {{- include "gpuledger.policyVariables" . | nindent 4 }}
    # A Deployment's pods get its name, so that the lease's name stays the same from pod to pod.
    - name: name
      expression: >-
        request.namespace + '/' + (has(object.metadata.name) ? object.metadata.name
          : object.metadata.generateName
              .split('-' + object.metadata.labels[?'pod-template-hash'].orValue('/') + '-')[0]
              .find('.*[^-]'))
    # A pod that is not restarted needs no room kept. With DRA the scheduler keeps the room, and
    # room kept for a deleted pod would refuse the pod that is placed there next.
    - name: keepsRoom
      expression: >-
        object.spec.?restartPolicy.orValue('Always') == 'Always'
          && size(variables.engine.?resources.?claims.orValue([])) == 0
    # The annotation's options come last, so they override these.
    - name: wrapper
      expression: >-
        ['python3', '/run/gpuledger.pyz', 'run', '--name=' + variables.name.find('.{1,128}'),
          '--wait=2m', '--connect-timeout=2m']
        + (variables.keepsRoom ? ['--keep-room=5m'] : [])
        + variables.options
        + ['--']
    - name: path
      expression: >-
        '/spec/containers/'
          + string(object.spec.containers.map(c, c.name).indexOf(string(variables.engine.name)))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # In order: the lists that the pod lacks, the command, the group, the variables, the mounts
        # and a start-up probe, without which a liveness probe would kill the container as it waits.
        # The launcher is mounted as a file too. On a new node, the kubelet then holds the pod back
        # until the daemon has published it.
        expression: >-
          variables.isWrapped || variables.obstacle != '' ? [] :
            ((has(object.spec.volumes) ? [] : ['/spec/volumes'])
              + (has(variables.engine.env) ? [] : [variables.path + '/env'])
              + (has(variables.engine.volumeMounts) ? [] : [variables.path + '/volumeMounts'])
            ).map(path, JSONPatch{op: 'add', path: path, value: []})
            + [
              JSONPatch{op: 'add', path: variables.path + '/command',
                value: variables.wrapper + variables.engine.command},
              JSONPatch{op: 'add', path: '/spec/securityContext/supplementalGroups',
                value: object.spec.securityContext.?supplementalGroups.orValue([])
                  .filter(group, group != {{ $group }}) + [{{ $group }}]}
            ]
            + [
              {'name': dyn('POD_NAME'), 'valueFrom': dyn({'fieldRef': {'fieldPath': 'metadata.name'}})},
              {'name': dyn('POD_NAMESPACE'), 'value': dyn(request.namespace)},
              {'name': dyn('GPULEDGER_CONTAINER'), 'value': dyn(variables.engine.name)}
            ].filter(new, !variables.engine.?env.orValue([]).exists(old, old.name == new.name))
              .map(new, JSONPatch{op: 'add', path: variables.path + '/env/-', value: new})
            + [
              JSONPatch{op: 'add', path: '/spec/volumes/-', value: Object.spec.volumes{
                name: 'gpuledger', hostPath: {'path': {{ $folder }}, 'type': 'Directory'}}},
              JSONPatch{op: 'add', path: '/spec/volumes/-', value: Object.spec.volumes{
                name: 'gpuledger-launcher', hostPath: {'path': {{ $folder }} + '/gpuledger.pyz', 'type': 'File'}}},
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: Object.spec.containers.volumeMounts{
                name: 'gpuledger', mountPath: '/run/gpuledger', readOnly: true}},
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: Object.spec.containers.volumeMounts{
                name: 'gpuledger-launcher', mountPath: '/run/gpuledger.pyz', readOnly: true}}
            ]
            + (!has(variables.engine.livenessProbe) || has(variables.engine.startupProbe) ? [] : [
              JSONPatch{op: 'copy', from: variables.path + '/livenessProbe', path: variables.path + '/startupProbe'},
              JSONPatch{op: 'add', path: variables.path + '/startupProbe/periodSeconds', value: 10},
              JSONPatch{op: 'add', path: variables.path + '/startupProbe/failureThreshold', value: 360}
            ])
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {{- include "gpuledger.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  policyName: {{ include "gpuledger.name" . }}
{{- end }}
