{{- /* GKE only allows the system classes in a namespace with such a quota. */ -}}
{{- if or (hasPrefix "system-" (.Values.operator.priorityClassName | default "")) (hasPrefix "system-" (.Values.ebpf.priorityClassName | default "")) (include "cloudtaser.hasNodeService" .) }}
apiVersion: v1
kind: ResourceQuota
{{ include "cloudtaser.metadata" . }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
{{- end }}
