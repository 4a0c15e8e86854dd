apiVersion: v2
name: cloudtaser-relay
description: CloudTaser's relay, which Ports and clusters both dial.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
