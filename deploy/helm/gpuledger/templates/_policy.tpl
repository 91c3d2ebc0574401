{{/*
The variables that both policies share, so that a pod is either wrapped or warned about.
They follow `pod`: a Pod, or a workload's pod template.
*/}}
{{- define "gpuledger.policyVariables" -}}
- name: annotations
  expression: variables.pod.metadata.?annotations.orValue({})
# The container to wrap: the one that is named, the only one, or the only one with a GPU.
- name: candidates
  expression: >-
    variables.pod.spec.containers.filter(c,
      'gpuledger/container' in variables.annotations
        ? c.name == variables.annotations['gpuledger/container']
        : size(variables.pod.spec.containers) == 1
          || size(c.?resources.?claims.orValue([])) > 0
          || c.?resources.?limits.orValue({}).exists(name,
            name.startsWith('nvidia.com/') && string(c.resources.limits[name]) != '0'))
- name: engine
  expression: variables.candidates[0]
- name: isWrapped
  expression: >-
    variables.candidates.exists(c,
      (c.?command.orValue([]) + c.?args.orValue([])).join(' ').matches('gpuledger([.]pyz)?\\s+run\\s'))
- name: security
  expression: >-
    namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce']
      .orValue('{{ .Values.policy.defaultPodSecurity | default "privileged" }}')
- name: options
  expression: string(variables.annotations[?'gpuledger/options'].orValue('')).findAll('\\S+')
# Why it cannot be wrapped, with the fix. Empty if it can.
- name: obstacle
  expression: >-
    size(variables.candidates) != 1
      ? 'set the annotation gpuledger/container to the name of the container to wrap'
    : size(variables.engine.?command.orValue([])) == 0
      ? 'container ' + string(variables.engine.name) + ' has no command, and the entrypoint of its'
        + ' image cannot be read here: write it out, as in command: [vllm, serve]'
    : variables.engine.?image.orValue('').matches(
        'ollama/ollama|/text-embeddings-inference|/llama[.]cpp:(server|light)')
      ? 'its image has no Python, which the wrapper needs: use an image with python3'
    : variables.pod.spec.?os.?name.orValue('') == 'windows'
      ? 'it is for Windows, and the wrapper runs only on Linux: remove the label'
    : variables.security != 'privileged'
      ? 'its namespace enforces the Pod Security level ' + variables.security
        + ', which forbids the hostPath: label it pod-security.kubernetes.io/enforce=privileged'
    : variables.pod.spec.?volumes.orValue([]).exists(v, v.name in ['gpuledger', 'gpuledger-launcher'])
      || variables.engine.?volumeMounts.orValue([]).exists(m, m.mountPath.startsWith('/run/gpuledger'))
      ? 'it has its own volume named gpuledger, or a mount at /run/gpuledger: remove that'
    : variables.options.exists(word, word.matches('^--$|(^|=)[\'"]'))
      ? 'the annotation gpuledger/options has a -- or quotes, which would stop the wrapper: remove them'
    : ''
{{- end }}
