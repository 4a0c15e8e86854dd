apiVersion: v2
name: cloudtaser-port
description: CloudTaser's Port, for a cluster beside the store in the EU.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
