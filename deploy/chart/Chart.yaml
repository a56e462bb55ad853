apiVersion: v2
name: holdover
description: Keeps a deleted pod's CPUs, devices and volumes held until the kernel confirms that it is gone
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
