#!/usr/bin/env bash
# Prints the chart as a plain manifest, with its default values.
set -euo pipefail

cat <<EOF
# The chart in deploy/chart, with its default values. Set the image before you apply it.
# Do not edit: \`make manifest\` writes this file.
apiVersion: v1
kind: Namespace
metadata:
  name: holdover
  labels:
    pod-security.kubernetes.io/enforce: privileged
EOF
# Versions of helm differ in their blank lines.
helm template holdover "$(dirname "$0")/chart" --namespace holdover --no-hooks --kube-version 1.34.0 | sed '/^ *$/d'
