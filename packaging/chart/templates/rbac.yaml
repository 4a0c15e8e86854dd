{{- /* docs/reference/chart.md gives the reason for each right. */ -}}
apiVersion: v1
kind: ServiceAccount
{{ include "cloudtaser.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-operator
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  # operator-policies.yaml narrows these to what a restart, a new cluster key, our conditions and stand-ins need.
  - {apiGroups: [""], resources: [namespaces, pods, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: [get, patch]}
  {{- if .Values.operator.registries.readPullSecrets }}
  - {apiGroups: [""], resources: [secrets, serviceaccounts], verbs: [get]}
  {{- end }}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtaserconfigs], verbs: [create, delete, list, update, watch]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtasersecrets], verbs: [create, delete, get, list, update, watch]}
  - {apiGroups: [api.cloudtaser.io], resources: [clustercloudtaserconfigs, clustercloudtasersecrets], verbs: [list, watch]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtasersecrets/status], verbs: [patch, update]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtaserconfigs/status, clustercloudtaserconfigs/status, clustercloudtasersecrets/status], verbs: [update]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtaserlinks], verbs: [create, list, watch]}
  - apiGroups: [api.cloudtaser.io]
    resources: [cloudtaserlinks/status]
    resourceNames: [{{ .Release.Namespace | quote }}]
    verbs: [update]
  {{- if include "cloudtaser.hasShield" . }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, patch, watch]}
  {{- end }}
  {{- if .Values.wrapper.imageVolume }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.ebpf.enabled }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtasernodes], verbs: [create, delete, get, list]}
  - {apiGroups: [api.cloudtaser.io], resources: [cloudtasernodes/status], verbs: [update]}
  {{- end }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [cloudtaser-operator-webhook]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-operator
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Namespace }}-operator}
subjects:
  - {kind: ServiceAccount, name: cloudtaser-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "cloudtaser.metadata" . }}
rules:
  # Kubernetes cannot limit `create` to a name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [cloudtaser-cluster-key], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [cloudtaser-webhook-certificates], verbs: [get, update]}
  {{- if and .Values.ebpf.enabled (not (include "cloudtaser.tlsSecret" (list . "controller"))) }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [cloudtaser-control-certificates, cloudtaser-ebpf-tls], verbs: [get, update]}
  {{- end }}
  {{- with .Values.operator.registries.credentialsSecret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
  {{- end }}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [cloudtaser-operator], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudtaser-operator], verbs: [get]}
  {{- if include "cloudtaser.hasNodeService" . }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cloudtaser-node], verbs: [get, patch]}
  {{- end }}
  {{- if include "cloudtaser.leaderElect" . }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [cloudtaser-operator], verbs: [get, patch, update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "cloudtaser.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cloudtaser-operator}
subjects:
  - {kind: ServiceAccount, name: cloudtaser-operator, namespace: {{ .Release.Namespace | quote }}}
