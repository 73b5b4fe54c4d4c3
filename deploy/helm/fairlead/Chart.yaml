apiVersion: v2
name: fairlead
description: Load balancers, addresses, machine ports and firewalls for private clouds
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
