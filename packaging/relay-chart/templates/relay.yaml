{{- $service := .Values.service }}
apiVersion: v1
kind: Service
{{ include "relay.metadata" . }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  {{- if ne $service.type "ClusterIP" }}
  # The relay's limits count by the peer's own address.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "relay.selector" . | nindent 4 }}
  ports:
    - {name: tcp, port: {{ int $service.port }}, targetPort: tcp, protocol: TCP}
    {{- if $service.udp }}
    - {name: udp, port: {{ int $service.port }}, targetPort: udp, protocol: UDP}
    {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "relay.metadata" . }}
spec:
  serviceName: {{ .Release.Name | quote }}
  # A Port and a cluster must meet in the same process, so a second relay is a second release.
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "relay.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "relay.labels" . | nindent 8 }}
    spec:
      {{- include "relay.pod" . | nindent 6 }}
      containers:
        - name: relay
          {{- include "relay.container" . | nindent 10 }}
          args: [run, --port=8443]
          env:
            - {name: CLOUDTASER_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            {{- with .Values.address }}
            - {name: CLOUDTASER_RELAY_ADDRESS, value: {{ quote . }}}
            {{- end }}
          ports:
            - {name: tcp, containerPort: 8443, protocol: TCP}
            - {name: udp, containerPort: 8443, protocol: UDP}
          readinessProbe:
            tcpSocket: {port: tcp}
            periodSeconds: 3
          livenessProbe:
            exec: {command: [/cloudtaser-relay, probe]}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: settings, mountPath: /etc/cloudtaser-relay}
            - {name: status, mountPath: /run/cloudtaser-relay}
      volumes:
        - {name: status, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
  volumeClaimTemplates:
    - metadata: {name: settings}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.volume.size }}}}
