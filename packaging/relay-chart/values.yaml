# docs/guides/port-on-kubernetes.md describes each value. A release is one relay, with one key and one address.

image:
  # `scripts/images` pushes the image to your registry, and prints these values. No tag means appVersion.
  repository: localhost/cloudtaser/relay
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# error, warn, info or debug.
logLevel: info

# HOST[:PORT], where Ports and clusters reach the relay. It goes into the command that `tenant add` prints.
address: ""

service:
  type: LoadBalancer
  port: 443
  # Turn it off where a load balancer cannot carry UDP beside TCP. Peers then use TCP.
  udp: true
  annotations: {}

volume:
  # No class means the cluster's default.
  storageClassName: ""
  size: 1Gi

resources:
  requests: {cpu: 100m, memory: 64Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
# The group that may write the volumes. On OpenShift, which chooses one itself, set it to null.
fsGroup: 65532
