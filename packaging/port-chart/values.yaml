# docs/guides/port-on-kubernetes.md describes each value.

image:
  # `scripts/images` pushes the image to your registry, and prints these values. No tag means appVersion.
  repository: localhost/cloudtaser/port
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# error, warn, info or debug.
logLevel: info

# Each has a key and an audit log of its own. With one, pods that start during an upgrade wait for it.
replicaCount: 2

store:
  address: ""
  # PEM. It replaces the public roots.
  caCert: ""
  namespace: ""
  tlsServerName: ""
  # A Secret with tls.crt and tls.key, for a store that asks for a client certificate.
  clientCertificateSecret: ""

# The numbers of port.toml, such as poll_seconds and audit_keep_days.
settings: {}

# For a trial only. Whoever runs this cluster can then read every secret that it is granted.
serveOwnCluster: false

volumes:
  # No class means the cluster's default.
  storageClassName: ""
  keySize: 1Gi
  auditSize: 10Gi

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
# The group that may write the volumes. On OpenShift, which chooses one itself, set it to null.
fsGroup: 65532
# Such as HTTPS_PROXY, for the way to relays.
extraEnv: []
# Such as a log shipper, which can mount the volume `audit`.
extraContainers: []
