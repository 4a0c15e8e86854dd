{{- define "port.selector" -}}
app.kubernetes.io/name: cloudtaser-port
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "port.labels" -}}
{{ include "port.selector" . }}
app.kubernetes.io/part-of: cloudtaser
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "port.metadata" -}}
metadata:
  name: cloudtaser-port
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "port.labels" . | nindent 4 }}
{{- end }}

{{/* The tag may be a digest. */}}
{{- define "port.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- printf "%s%s%s" .Values.image.repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag | quote }}
{{- end }}

{{/* It meets Pod Security `restricted`, and has no access to the API server. */}}
{{- define "port.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ merge (deepCopy .Values.nodeSelector) (dict "kubernetes.io/os" "linux") | toJson }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.fsGroup }}
  fsGroup: {{ int . }}
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
{{- end }}

{{- define "port.container" -}}
image: {{ include "port.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* port.toml. A string in JSON is one in TOML too, so no value can become a setting. */}}
{{- define "port.settings" -}}
{{- $store := .Values.store -}}
version = 1
key_file = "/var/lib/cloudtaser-port/port.key"
{{- if not .Values.serveOwnCluster }}
host_cluster_token_file = "/run/host-cluster/token"
{{- end }}
{{- range $name, $number := .Values.settings }}
{{ $name }} = {{ int64 $number }}
{{- end }}

[store]
address = {{ toJson (trim $store.address) }}
{{- if $store.caCert }}
ca_file = "store-ca.pem"
{{- end }}
{{- with $store.namespace }}
namespace = {{ toJson . }}
{{- end }}
{{- with $store.tlsServerName }}
tls_server_name = {{ toJson . }}
{{- end }}
{{- if $store.clientCertificateSecret }}
client_certificate = { certificate_file = "/run/store-client/tls.crt", key_file = "/run/store-client/tls.key" }
{{- end }}
{{ end }}
