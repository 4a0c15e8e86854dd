{{- define "cloudtaser.selector" -}}
app.kubernetes.io/name: cloudtaser-operator
{{- end }}

{{- define "cloudtaser.labels" -}}
{{ include "cloudtaser.selector" . }}
{{ include "cloudtaser.releaseLabels" . }}
{{- end }}

{{- define "cloudtaser.releaseLabels" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: cloudtaser
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of an object that belongs to the operator and lives beside it. */}}
{{- define "cloudtaser.metadata" -}}
metadata:
  name: cloudtaser-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
{{- end }}

{{- define "cloudtaser.replicas" -}}
{{ ternary (max 3 .Values.operator.replicaCount) (int .Values.operator.replicaCount) .Values.operator.ha }}
{{- end }}

{{- define "cloudtaser.leaderElect" -}}
{{ if or .Values.operator.leaderElect (gt (int (include "cloudtaser.replicas" .)) 1) }}true{{ end }}
{{- end }}

{{- define "cloudtaser.brokerPort" -}}7843{{- end }}

{{/* Takes an image's values and the chart. The tag may be a digest. */}}
{{- define "cloudtaser.image" -}}
{{- $tag := (first .).tag | default (last .).AppVersion }}
{{- printf "%s%s%s" (first .).repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag | quote }}
{{- end }}

{{- define "cloudtaser.pullSecrets" -}}
{{- $names := list }}
{{- range .Values.imagePullSecrets }}
{{- $names = append $names (ternary . (get (ternary dict . (kindIs "string" .)) "name") (kindIs "string" .)) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{- define "cloudtaser.imagePullSecrets" -}}
{{- with include "cloudtaser.pullSecrets" . | fromJsonArray -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "cloudtaser.startupToleration" -}}
{"key": "startup-taint.cluster-autoscaler.kubernetes.io/cloudtaser", "operator": "Exists"}
{{- end }}

{{- define "cloudtaser.storeAddress" -}}
{{ .Values.operator.secretstore.address | default .Values.operator.vaultAddress | default "" }}
{{- end }}

{{/* Those that pods may use in direct mode. The first is the default. */}}
{{- define "cloudtaser.storeAddresses" -}}
{{ prepend .Values.operator.secretstore.allowedAddresses (include "cloudtaser.storeAddress" .) | uniq | toJson }}
{{- end }}

{{- define "cloudtaser.admission" -}}
webhookPort: {{ include "cloudtaser.webhookPort" . }}
service: cloudtaser-operator.{{ .Release.Namespace }}.svc
brokerPort: {{ include "cloudtaser.brokerPort" . }}
certificateLifetime: {{ .Values.operator.webhook.certificateLifetime | quote }}
wrapper:
  image: {{ include "cloudtaser.image" (list .Values.wrapper.image .Chart) }}
  pullPolicy: {{ .Values.wrapper.image.pullPolicy }}
  pullSecrets: {{ include "cloudtaser.pullSecrets" . }}
  platforms: {{ toJson .Values.wrapper.platforms }}
  {{- if .Values.wrapper.imageVolume }}
  imageVolume: true
  {{- end }}
s3Proxy:
  image: {{ include "cloudtaser.image" (list .Values.s3Proxy.image .Chart) }}
  pullPolicy: {{ .Values.s3Proxy.image.pullPolicy }}
  resources: {{ toJson .Values.s3Proxy.resources }}
registries: {{ toJson .Values.operator.registries }}
{{- if include "cloudtaser.hasNodeService" . }}
nodeService: true
{{- end }}
{{- if include "cloudtaser.hasShield" . }}
shield:
  image: {{ include "cloudtaser.image" (list .Values.shield.image .Chart) }}
{{- end }}
{{- if eq .Values.operator.secretBackend "vault" }}
direct:
  addresses: {{ include "cloudtaser.storeAddresses" . }}
  caCert: {{ toJson .Values.operator.secretstore.caCert }}
  authPath: {{ toJson .Values.operator.vault.authPath }}
  pollSeconds: {{ int .Values.operator.secretstore.pollSeconds }}
{{- end }}
{{- if .Values.ebpf.enabled }}
agent: {{- include "cloudtaser.agentSettings" . | nindent 2 }}
{{- end }}
{{- end }}
