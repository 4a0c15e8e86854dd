{{/* The defaults that depend on where the chart is installed. docs/guides/platforms.md has the reasons. */}}

{{- define "cloudtaser.isOpenShift" -}}
{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{- define "cloudtaser.webhookPort" -}}
{{ .Values.operator.webhook.port | default (ternary 10250 9443 (or (contains "-gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1"))) }}
{{- end }}

{{- define "cloudtaser.agentPort" -}}
{{ .Values.ebpf.port | default (ternary 7844 9844 (empty (include "cloudtaser.isOpenShift" .))) }}
{{- end }}

{{- define "cloudtaser.runtimeSocket" -}}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- if .Values.ebpf.runtimeSocket }}{{ .Values.ebpf.runtimeSocket }}
{{- else if include "cloudtaser.isOpenShift" . }}/run/crio/crio.sock
{{- else if or (contains "+k3s" $version) (contains "+rke2" $version) }}/run/k3s/containerd/containerd.sock
{{- else if contains "+k0s" $version }}/run/k0s/containerd.sock
{{- else }}/run/containerd/containerd.sock
{{- end }}
{{- end }}

{{/* `helm upgrade --reuse-values` from a release without the node service has no such values. */}}
{{- define "cloudtaser.hasNodeService" -}}
{{ if (.Values.node | default dict).enabled }}true{{ end }}
{{- end }}

{{- define "cloudtaser.nodePort" -}}7846{{- end }}

{{- define "cloudtaser.hasShield" -}}
{{ if (.Values.shield | default dict).enabled }}true{{ end }}
{{- end }}

{{- define "cloudtaser.kubeletDir" -}}
{{ .Values.shield.kubeletDir | default (ternary "/var/lib/k0s/kubelet" "/var/lib/kubelet" (contains "+k0s" .Capabilities.KubeVersion.Version)) | clean }}
{{- end }}

{{/* A node affinity's demand for what our images are built for. */}}
{{- define "cloudtaser.architectures" -}}
{{- $all := list }}
{{- range .Values.wrapper.platforms }}{{ $all = append $all (base .) }}{{ end -}}
{"key": "kubernetes.io/arch", "operator": "In", "values": {{ toJson $all }}}
{{- end }}

{{/* The demands for a node that can run the agent or the node service. Fargate's, virtual and AKS's hosted nodes run no DaemonSet. */}}
{{- define "cloudtaser.agentDemands" -}}
- {{ include "cloudtaser.architectures" . }}
- {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
- {key: type, operator: NotIn, values: [virtual-kubelet]}
- {key: kubernetes.azure.com/hostedvm, operator: NotIn, values: ["true"]}
{{- end }}
