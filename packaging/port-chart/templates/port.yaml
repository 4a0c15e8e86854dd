{{- if not (hasPrefix "https://" (trim .Values.store.address | lower)) }}
{{- fail "Set store.address to the store's https:// URL, as the Port's pods reach it" }}
{{- end }}
{{- if contains "PRIVATE KEY" .Values.store.caCert }}
{{- fail "store.caCert holds a private key. Give the certificate alone" }}
{{- end }}
{{- $files := dict "port.toml" (include "port.settings" .) "store-ca.pem" .Values.store.caCert }}
apiVersion: v1
kind: ConfigMap
{{ include "port.metadata" . }}
data: {{ toJson $files }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "port.metadata" . }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "port.metadata" . }}
spec:
  # The field is required. There is no such Service, since a Port only dials out.
  serviceName: cloudtaser-port
  replicas: {{ int .Values.replicaCount }}
  # No replica is ready before `source bootstrap`, which needs the keys of all.
  podManagementPolicy: Parallel
  # Brokers find a Port within this time, and only then does the next one stop.
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "port.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "port.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ toJson $files | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: port
    spec:
      {{- include "port.pod" . | nindent 6 }}
      serviceAccountName: cloudtaser-port
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "port.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: port
          {{- include "port.container" . | nindent 10 }}
          args: [run, --make-key]
          env:
            - {name: CLOUDTASER_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          readinessProbe:
            exec: {command: [/cloudtaser-port, probe, ready]}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [/cloudtaser-port, probe, alive]}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: settings, mountPath: /etc/cloudtaser, readOnly: true}
            - {name: key, mountPath: /var/lib/cloudtaser-port}
            - {name: audit, mountPath: /var/log/cloudtaser}
            - {name: status, mountPath: /run/cloudtaser-port}
            - {name: host-cluster, mountPath: /run/host-cluster, readOnly: true}
            {{- if .Values.store.clientCertificateSecret }}
            - {name: store-client, mountPath: /run/store-client, readOnly: true}
            {{- end }}
        {{- range .Values.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        - {name: settings, configMap: {name: cloudtaser-port}}
        - {name: status, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        # Nothing accepts this audience. The Port only looks at which key has signed the token.
        - name: host-cluster
          projected:
            sources: [{serviceAccountToken: {path: token, audience: cloudtaser-port-host, expirationSeconds: 600}}]
        {{- with .Values.store.clientCertificateSecret }}
        - {name: store-client, secret: {secretName: {{ quote . }}}}
        {{- end }}
  volumeClaimTemplates:
    {{- range $name, $size := dict "key" .Values.volumes.keySize "audit" .Values.volumes.auditSize }}
    - metadata: {name: {{ $name }}}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.volumes.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote $size }}}}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "port.metadata" . }}
spec:
  podSelector:
    matchLabels: {{- include "port.selector" . | nindent 6 }}
  policyTypes: [Ingress]
{{- if gt (int .Values.replicaCount) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "port.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "port.selector" . | nindent 6 }}
{{- end }}
